"""What every stage declares, and the kind of stage for which the pipeline decodes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from egocache.cache_schema.annotations import Facet, Span
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column, Detects, Role, Tracks, Traits
from egocache.cache_schema.seen import Seen
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.markers import Earlier, FullPrecision
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime


class Stage(ABC):
    """Turns one clip into rows of features. Subclass `FaceStage`, `AudioStage`, `DerivedStage` or `DetectionStage`.

    Write `columns`, the method that the subclass asks for, and `load` and `files` if there is a model. The attributes
    are declarations: set those that differ for your stage, as a property if they depend on its settings.
    Leave `traits` alone, and do no work in `__init__`, which runs whenever an extraction is planned.
    """

    # These are part of the key.
    Settings: ClassVar[type[Settings]] = Settings  # only what changes the result
    version: ClassVar[int] = 1  # raise it whenever the same settings would give other values
    upstream: tuple[str, ...] = ()  # stages whose entries it is given
    reads: tuple[Facet, ...] = ("spans",)  # the parts of a clip that it uses
    tracks: Tracks = "person"  # what each step belongs to
    rate_hz: float | None = GRID_HZ  # None: one step on each track

    # These guide extraction.
    file_settings: ClassVar[tuple[str, ...]] = ()  # they only say where `files` are, so they stay out of the key
    follows: ClassVar[str | None] = None  # a stage whose settings are this one's defaults
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 32, "cuda": 256}
    needs_media = True  # if it reads media: whether a dataset with none is a mistake

    # These are stored with the recipe, for whoever reads the features.
    role: Role | None = None  # what exports, reports and scoring may use it for
    detects: Detects | None = None  # the annotation that it supplies to clips which lack it
    decodes: tuple[Literal["picture", "sound"], ...] | None = None  # None: judged by `reads` and `tracks`
    covers_wearer = True  # whether the wearer's own utterances have steps
    context_setting: str | None = None  # the setting that says how many seconds are covered before an utterance's end
    unshared_settings: tuple[str, ...] = ()  # those that its followers do not inherit
    evaluation_noise: str | None = None  # the follower that gives these features under noise, for `--robustness`
    snr_db: tuple[float, ...] = ()  # of a noisy stage: the ratios that its variants are divided among, in order
    lip_margin: float | None = None  # if it encodes the square around the lips: its margin, so that reports can draw it

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """The arrays that the stage gives. The main one is `values`."""

    def files(self) -> dict[str, Path]:
        """The weights and side files that the result depends on, downloaded if need be."""
        return {}

    def deferred_files(self) -> dict[str, str]:
        """Digests of published files that the stage fetches, and checks, only once a clip needs them."""
        return {}

    def fitted_on(self) -> Seen | None:
        """The clips that its weights were fitted on. No run built on them can be scored on those."""
        return None

    def load(self, runtime: "Runtime") -> None:  # noqa: B027
        """Load models, and import torch. It is called once per process, and only if there is work to do."""

    def traits(self) -> Traits:
        """The declarations that are stored with the recipe."""
        full_precision = FullPrecision.values_in(self.Settings).items()
        return Traits(
            **{name: getattr(self, name) for name in Traits.__struct_fields__ if hasattr(Stage, name)},
            earlier_values=Earlier.values_in(self.Settings),
            reduced_precision=any(getattr(self.settings, key) != value for key, value in full_precision),
        )


class DerivedStage(Stage):
    """Works from annotations, side files and other stages' entries, without decoding.

    Write `columns` and `compute`. Leave `list_tracks` alone unless the tracks are other people than the speakers.
    """

    def list_tracks(self, clip: ClipData, upstream: Mapping[str, Entry]) -> list[Span] | list[str]:
        """What `Steps.track` counts."""
        return clip.spans if self.tracks == "utterance" else clip.speakers

    @abstractmethod
    def compute(self, clip: ClipData, upstream: Mapping[str, Entry]) -> Iterable[Steps]:
        """The clip's steps, in pieces of any size."""
