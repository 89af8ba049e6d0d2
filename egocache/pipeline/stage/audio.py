"""Stages that work on each utterance's sound, which the pipeline decodes for them."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.entry import Steps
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
    survey: Any = None  # what the stage's `survey` found for this clip


class AudioSettings(Settings):
    wearer: bool = Field(True, description="Include the camera wearer's own speech")


class AudioStage(Stage):
    """Gives steps at a fixed rate through each utterance, from that utterance's sound alone.

    Write `columns` and `encode`, and set `rate_hz`. With `rate_hz = None` an utterance has one step, which is the mean
    of its windows' rows. Leave `reads`, `tracks` and `window_s` alone.
    """

    Settings: ClassVar[type[AudioSettings]] = AudioSettings
    window_s: ClassVar[int] = 30
    tracks = "utterance"
    rate_hz: float | None = 50
    unshared_settings: tuple[str, ...] = ("wearer",)

    @property
    def covers_wearer(self) -> bool:  # type: ignore[override]
        return bool(self.settings.wearer)

    @property
    def reads(self) -> tuple[Facet, ...]:  # type: ignore[override]
        return ("media", "spans") if self.covers_wearer else ("media", "spans", "wearer")

    def listens_to(self, clip: ClipData) -> list[Span]:
        """The utterances whose sound it is given."""
        return [span for span in clip.spans if self.covers_wearer or span.speaker != clip.wearer]

    def survey(self, clip: ClipData, warn: Callable[[str], None]) -> Any:
        """Decide what holds for a whole clip, such as its language. `encode` gets the result as `Speech.survey`."""
        return None

    @abstractmethod
    def encode(self, speech: Sequence[Speech]) -> list[dict[str, Array]]:
        """The columns of each window, with `ceil(seconds * rate_hz)` rows, or one row if there is no rate."""


class UtteranceStage(AudioStage):
    """Gives one step for every utterance, the wearer's included, made in its own way.

    Write `columns`, `encode`, which may give anything for a window, and `summarise`, which makes steps of that.
    """

    Settings: ClassVar[type[Settings]] = Settings  # type: ignore[assignment]
    reads: tuple[Facet, ...] = ("media", "spans")
    rate_hz = None
    unshared_settings = ()
    covers_wearer = True

    @abstractmethod
    def summarise(self, clip: ClipData, heard: Mapping[Span, list[dict[str, Array]]]) -> Steps:
        """`heard` has the windows that had sound, in order of time. `Steps.track` counts `clip.spans`."""
