"""What every stage declares, and the kind of stage for which the pipeline decodes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column, Facet, Tracks
from egocache.cache_schema.seen import Seen
from egocache.cache_schema.timing import GRID_HZ
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.settings import Settings

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime


class Stage(ABC):
    version: ClassVar[int] = 1  # raise it whenever the same settings would give other values
    follows: ClassVar[str | None] = None  # a stage whose backbone settings are this one's defaults
    file_settings: ClassVar[tuple[str, ...]] = ()  # they say where `files` are, so they stay out of the key
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 32, "cuda": 256}

    Settings: ClassVar[type[Settings]] = Settings  # only what changes the result

    upstream: tuple[str, ...] = ()
    reads: tuple[Facet, ...] = ("spans",)
    needs_media = True  # if it reads media: whether a dataset with none is a mistake
    tracks: Tracks = "person"
    rate_hz: float | None = GRID_HZ

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def files(self) -> dict[str, Path]:
        """The weights and side files that the result depends on, downloaded if need be."""
        return {}

    def deferred_files(self) -> dict[str, str]:
        """Digests of published files that the stage fetches, and checks, only once a clip needs them."""
        return {}

    def fitted_on(self) -> Seen | None:
        """The clips that its weights were fitted on. No run built on them can be scored on those."""
        return None

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """The arrays that the stage gives. The main one is `values`."""

    def load(self, runtime: "Runtime") -> None:  # noqa: B027
        """Load models. Called once per process."""


class DerivedStage(Stage):
    """Works from annotations, side files and other stages' entries, without decoding."""

    def list_tracks(self, clip: ClipData, upstream: Mapping[str, Entry]) -> list[Span] | list[str]:
        """What `Steps.track` counts."""
        return clip.spans if self.tracks == "utterance" else clip.speakers

    @abstractmethod
    def compute(self, clip: ClipData, upstream: Mapping[str, Entry]) -> Iterable[Steps]:
        """The clip's steps, in pieces of any size."""
