"""What every source hands to `ingest`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from egocache.cache_schema.annotations import Boxes, Facet, Utterance
from egocache.cache_schema.clip import Media

WEARER = "wearer"  # the wearer's speaker id in detected speech, unless the clip names one
NOTICE_FILE = "NOTICE.txt"
_LONGEST_NOTICE = 300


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
    depends_on: list[Path] = field(default_factory=list)  # as in `Reading`, for this clip alone
    prefers_text: bool = False  # its text, such as a corrected transcript, takes the place of Whisper's words


@dataclass(frozen=True)
class Reading:
    root: Path  # identifies the dataset, so that ingesting it again replaces its clips
    clips: list[SourceClip]
    dropped: Counter[str]  # reason in words -> count
    partial_download: bool = False  # a clip whose media file is absent is left out, and is no fault
    # The annotation files (or folders of them) that were read, and those that would be if they appeared.
    # When one of them changes, the cache refuses to be read until the dataset is ingested again.
    depends_on: list[Path] = field(default_factory=list)
    left_out: dict[str, list[Path]] = field(default_factory=dict)  # reason in words -> files that were not read

    def notice(self) -> str:
        """What the dataset asks to have said beside every result, such as that it is synthetic."""
        path = self.root / NOTICE_FILE
        text = " ".join(path.read_text("utf-8-sig", errors="surrogateescape").split()) if path.is_file() else ""
        is_short_text = text.isprintable() and len(text) <= _LONGEST_NOTICE  # a licence may go by this name too
        return text if is_short_text else f"The data comes with a notice: see {NOTICE_FILE} in {self.root.name}."
