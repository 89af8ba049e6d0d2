"""What a stage is. Subclass `FaceStage`, `AudioStage` or `DerivedStage` in a file named after the stage.

The pipeline does the rest: keys, decoding, batching, masks and the commit. Keep the file cheap to
import, and load torch and weights in `load`, which is called only when there is work to do.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from egocache.cache_schema.annotations import MAX_GAP_S, Span
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column, Facet, Tracks
from egocache.cache_schema.sealed import Array
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.clip_data import ClipData
from egocache.pipeline.faces import Face
from egocache.pipeline.media.audio import Waveform
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

Precision = Literal["auto", "float32"]


class Stage(ABC):
    version: ClassVar[int] = 1  # raise it whenever the same settings would give other values
    upstream: ClassVar[tuple[str, ...]] = ()
    follows: ClassVar[str | None] = None  # a stage whose backbone settings are this one's defaults
    file_settings: ClassVar[tuple[str, ...]] = ()  # they say where `files` are, so they stay out of the key
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 32, "cuda": 256}

    Settings: ClassVar[type[Settings]] = Settings  # only what changes the result

    reads: tuple[Facet, ...] = ("spans",)
    tracks: Tracks = "person"
    rate_hz: float | None = GRID_HZ

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def files(self) -> dict[str, Path]:
        """The weights and side files that the result depends on, downloaded if need be."""
        return {}

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """The arrays that the stage gives. The main one is `values`."""

    def load(self, runtime: "Runtime") -> None:  # noqa: B027
        """Load models. Called once per process."""


class FaceSettings(Settings):
    max_gap_s: float = Field(MAX_GAP_S, ge=0, description="Boxes are interpolated across gaps up to this long")


class FaceStage(Stage):
    """One step per frame in which a person speaks, from that person's face."""

    Settings: ClassVar[type[FaceSettings]] = FaceSettings
    reads = ("media", "spans", "faces")
    frame_stride = 1

    @property
    def rate_hz(self) -> float:  # type: ignore[override]
        return GRID_HZ / self.frame_stride

    @abstractmethod
    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        """Each column, with a row per face. Add a `present` array to mask faces that gave nothing.

        `upstream` has a row per face too.
        """


@dataclass(frozen=True)
class Speech:
    """An utterance's sound, or one of the consecutive windows of a long one."""

    span: Span
    key: str  # the same for this stretch of this recording wherever it is computed, so it can seed noise
    waveform: Waveform  # 16 kHz mono


class AudioSettings(Settings):
    wearer: bool = Field(True, description="Include the camera wearer's own speech")


class AudioStage(Stage):
    """Steps at a fixed rate through each utterance, from that utterance's sound alone."""

    Settings: ClassVar[type[AudioSettings]] = AudioSettings
    window_s: ClassVar[int] = 30
    tracks = "utterance"
    rate_hz: float = 50

    @property
    def reads(self) -> tuple[Facet, ...]:  # type: ignore[override]
        return ("media", "spans") if self.settings.wearer else ("media", "spans", "wearer")

    @abstractmethod
    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """For each window, each column, with `ceil(seconds * rate_hz)` rows."""


class DerivedStage(Stage):
    """Works from annotations, side files and other stages' entries, without decoding."""

    def list_tracks(self, clip: ClipData, upstream: Mapping[str, Entry]) -> list[Span] | list[str]:
        """What `Steps.track` counts."""
        return clip.spans if self.tracks == "utterance" else clip.speakers

    @abstractmethod
    def compute(self, clip: ClipData, upstream: Mapping[str, Entry]) -> Iterable[Steps]:
        """The clip's steps, in pieces of any size."""
