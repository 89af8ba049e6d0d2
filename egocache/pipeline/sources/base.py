"""What every source hands to `ingest`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from egocache.cache_schema.annotations import Boxes, Utterance
from egocache.cache_schema.clip import Media
from egocache.cache_schema.recipe import Facet
from egocache.cache_schema.watching import FilePattern

WEARER = "wearer"  # the wearer's speaker id in detected speech, unless the clip names one


@dataclass(frozen=True)
class MediaRef:
    """Where a clip's sound and picture are. The file need not exist.

    `path` may also be a segment's folder in Ego4D's test set, with `audio/aud.wav` and `face/<frame>.jpg`.
    """

    path: Path
    offset_s: float = 0.0  # where the clip starts in the file
    duration_s: float | None = None  # None: to the end of the file
    from_first_frame: bool = False  # time zero is the first picture, not the start of the file
    box_frame_width: int | None = None  # width of the picture that boxes refer to, if not the file's
    box_only: bool = False  # backbones see the box alone, stretched square, as in Ego4D's test set


@dataclass(frozen=True)
class SourceClip:
    id: str
    split: str
    group: str  # clips that share people; the clip's own id if it shares none
    wearer: str  # the wearer's speaker id, or ""
    media: Media | None
    utterances: list[Utterance]  # no span twice, each with 0 <= start < end; the wearer's have no label
    faces: Boxes = field(default_factory=Boxes.of)
    bodies: Boxes = field(default_factory=Boxes.of)
    detectable: tuple[Facet, ...] = ()  # of faces and spans, those that are left to detection
    depends_on: list[Path | FilePattern] = field(default_factory=list)  # as in `Reading`, for this clip alone


@dataclass(frozen=True)
class Reading:
    root: Path  # identifies the dataset, so that ingesting it again replaces its clips
    clips: list[SourceClip]
    dropped: Counter[str]  # reason in words -> count
    partial_download: bool = False  # a clip whose media file is absent is left out, and is no fault
    # The annotation files (or folders of them) that were read, and those that would be if they appeared.
    # When one of them changes, the cache refuses to be read until the dataset is ingested again.
    depends_on: list[Path | FilePattern] = field(default_factory=list)
    left_out: dict[str, list[Path]] = field(default_factory=dict)  # reason in words -> files that were not read
