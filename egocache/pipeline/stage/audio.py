"""Stages that work on each utterance's sound, which the pipeline decodes for them."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import Field

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Facet
from egocache.pipeline.media.audio import Waveform
from egocache.pipeline.stage.base import Stage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array
from egocache.support.settings import Settings


@dataclass(frozen=True)
class Speech:
    """An utterance's sound, or one of the consecutive windows of a long one."""

    span: Span
    key: str  # the same for this stretch of this recording wherever it is computed, so it can seed noise
    waveform: Waveform  # 16 kHz mono
    # Work that one stage of a pass leaves for another, under a key that says exactly what it is.
    shared: dict[Hashable, Array] = field(default_factory=dict, compare=False)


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

    def listens_to(self, clip: ClipData) -> list[Span]:
        """The utterances whose sound it is given."""
        return [span for span in clip.spans if self.settings.wearer or span.speaker != clip.wearer]

    @abstractmethod
    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """For each window, each column, with `ceil(seconds * rate_hz)` rows."""


class UtteranceStage(AudioStage):
    """One step for every utterance, made from whatever `encode` gave for its windows."""

    Settings: ClassVar[type[Settings]] = Settings  # type: ignore[assignment]
    reads: tuple[Facet, ...] = ("media", "spans")
    rate_hz = None  # type: ignore[assignment]

    def listens_to(self, clip: ClipData) -> list[Span]:
        return clip.spans

    @abstractmethod
    def summarise(self, clip: ClipData, heard: Mapping[Span, list[dict[str, Array]]]) -> Steps:
        """`heard` has the windows that had sound, in order of time. `Steps.track` counts `clip.spans`."""
