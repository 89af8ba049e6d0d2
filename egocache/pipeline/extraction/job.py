"""The units of extraction: a plan has a job for each clip, and a job has a task for each stage."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.entry import Entry, EntryWriter
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.cache_schema.store import Failure, Store
from egocache.cache_schema.upkeep.integrity import mark_damaged
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.errors import DamagedError

if TYPE_CHECKING:
    from egocache.pipeline.extraction.worker import LoadedStage

_INDEX_BYTES_PER_STEP = 13  # track, time and present
_METADATA_BYTES = 5000
_VERSION = next((each.version for each in distributions(name="egocache")), "not installed")


@dataclass(frozen=True)
class Outcome:
    """How one (stage, clip) entry fared. This is all that a worker sends back."""

    stage: str
    clip: str
    result: Literal["computed", "reused", "failed"]
    cause: str = ""
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Job:
    """The recipes to compute for one clip."""

    clip: Clip
    utterances: list[Utterance]
    recipes: list[Recipe]  # upstream first
    whole_s: float | None = None  # the clip's length, if the job is to detect in all of it

    @property
    def speech_s(self) -> float:
        return sum(span.end_ms - span.start_ms for span, *_ in self.utterances) / 1000

    @property
    def length_s(self) -> float:
        """The seconds of video or of speech that there are to work through."""
        return self.speech_s if self.whole_s is None else self.whole_s

    def size_bytes(self, recipe: Recipe) -> int:
        """About how large the entry will be."""
        spans = [u.span for u in self.utterances if recipe.traits.covers_wearer or u.span.speaker != self.clip.wearer]
        lengths_s = [self.whole_s] if self.whole_s else [(span.end_ms - span.start_ms) / 1000 for span in spans]
        if context_s := recipe.context_s:  # as if everyone were always in view
            gaps_s = np.diff([0, *sorted(span.end_ms / 1000 for span in spans)])
            lengths_s = [gaps_s.clip(max=context_s).sum()] * len({span.speaker for span in spans} - {self.clip.wearer})
        steps = sum(length_s * (recipe.rate_hz or 0) + 1 for length_s in lengths_s)
        step_bytes = sum(
            np.prod(column.shape) * (64 if column.dtype == TEXT else np.dtype(column.dtype).itemsize)
            for column in recipe.columns.values()
        )
        return int(steps * (step_bytes + _INDEX_BYTES_PER_STEP)) + _METADATA_BYTES

    def seal(self, writer: EntryWriter, recipe: Recipe, device: str, precision: str, warnings: list[str]) -> None:
        """Finish an entry in its workspace, with a record of how it was made."""
        origin = {"clip": self.clip.id, "inputs": recipe.inputs(self.clip.facets), "egocache": _VERSION}
        made = {"device": device, "precision": precision, "created": datetime.now(UTC).isoformat()}
        writer.seal({**origin, **made, "warnings": warnings})

    def commit(self, store: Store, recipe: Recipe, built: Path) -> None:
        """Move a sealed entry to where readers find it. It replaces a damaged entry, and never a sound one."""
        target = entry_path(store, recipe, self.clip)
        store.commit(built, target, replace=standing(store, recipe, self.clip).condition == "damaged")
        store.clear_failure(target.name)

    def fail(self, store: Store, recipe: Recipe, cause: str) -> Outcome:
        """Record in the cache why this entry could not be made."""
        path = entry_path(store, recipe, self.clip)
        store.record_failure(path.name, Failure(recipe.stage, self.clip.id, cause, damaged=path.exists()))
        return Outcome(recipe.stage, self.clip.id, "failed", cause)


@dataclass(frozen=True)
class Plan:
    """What is missing from a cache, as one job per clip."""

    jobs: list[Job]
    reused: int
    failures: list[Outcome] = field(default_factory=list)  # entries that cannot even be tried

    @property
    def recipes(self) -> list[Recipe]:
        return list({recipe.key: recipe for job in self.jobs for recipe in job.recipes}.values())

    @property
    def size_bytes(self) -> int:
        return sum(job.size_bytes(recipe) for job in self.jobs for recipe in job.recipes)


@dataclass
class Task:
    """What a pass needs to run one stage on one clip, and where it writes the result."""

    loaded: "LoadedStage"
    clip: ClipData
    upstream: Mapping[str, Entry]  # committed entries; an upstream stage in the same pass is not among them
    path: Path  # where the entry is built
    on_progress: Callable[[float], None]  # takes a share of this task
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0  # spent in the stage's own code
    writer: EntryWriter = field(init=False)

    def start(self, tracks: list[Span] | list[str]) -> None:
        """Open the entry. `tracks` are the utterances or people that its steps will belong to."""
        self.writer = EntryWriter(self.path, self.loaded.recipe, tracks)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started_s = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started_s


def open_upstream(store: Store, recipe: Recipe, clip: Clip) -> Entry:
    """An entry that other work builds on. If it is damaged, the next extraction replaces it."""
    path = entry_path(store, recipe, clip)
    try:
        return Entry(path, recipe)
    except DamagedError as error:
        mark_damaged(store, path, clip.id, str(error))
        raise DamagedError(f"its upstream stage '{recipe.stage}' is damaged ({error}). Run extract again.") from None
