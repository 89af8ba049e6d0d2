"""What is missing from a cache, as one job per clip. Planning loads no model and decodes nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from egocache.cache_schema.annotations import Utterance
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.cache_schema.store import Failure, Store
from egocache.cache_schema.upkeep.integrity import mark_damaged
from egocache.pipeline.extraction.graph import build
from egocache.support.errors import DamagedError, InputError
from egocache.support.settings import suggest
from egocache.support.terminal import log

_INDEX_BYTES_PER_STEP = 13  # track, time and present
_METADATA_BYTES = 5000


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
    clip: Clip
    utterances: list[Utterance]
    recipes: list[Recipe]  # upstream first
    whole_s: float | None = None  # the clip's length, if the job is to detect in all of it

    @property
    def speech_s(self) -> float:
        return sum(span.end_ms - span.start_ms for span, *_ in self.utterances) / 1000

    @property
    def length_s(self) -> float:
        """Of what there is to work through."""
        return self.speech_s if self.whole_s is None else self.whole_s

    def size_bytes(self, recipe: Recipe) -> int:
        """About how large the entry will be."""
        spans = [
            u.span for u in self.utterances if recipe.settings.get("wearer", True) or u.span.speaker != self.clip.wearer
        ]
        lengths_s = [self.whole_s] if self.whole_s else [(span.end_ms - span.start_ms) / 1000 for span in spans]
        if recipe.tracks == "person" and (context_s := recipe.settings.get("context_s")):  # as if all were in view
            gaps_s = np.diff([0, *sorted(span.end_ms / 1000 for span in spans)])
            lengths_s = [gaps_s.clip(max=context_s).sum()] * len({span.speaker for span in spans} - {self.clip.wearer})
        steps = sum(length_s * (recipe.rate_hz or 0) + 1 for length_s in lengths_s)
        step_bytes = sum(
            np.prod(column.shape) * (64 if column.dtype == TEXT else np.dtype(column.dtype).itemsize)
            for column in recipe.columns.values()
        )
        return int(steps * (step_bytes + _INDEX_BYTES_PER_STEP)) + _METADATA_BYTES

    def fail(self, store: Store, recipe: Recipe, cause: str) -> Outcome:
        path = entry_path(store, recipe, self.clip)
        store.record_failure(path.name, Failure(recipe.stage, self.clip.id, cause, damaged=path.exists()))
        return Outcome(recipe.stage, self.clip.id, "failed", cause)


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    reused: int

    @classmethod
    def make(cls, store: Store, catalog: Catalog, recipes: Sequence[Recipe], clip_ids: Collection[str]) -> "Plan":
        """`recipes` includes every upstream recipe, upstream first."""
        _check_inputs(catalog, recipes)
        clips = [catalog.clips[clip_id] for clip_id in clip_ids]
        jobs = [
            Job(clip, catalog.utterances[clip.id], missing)
            for clip in clips
            if (missing := [recipe for recipe in recipes if not standing(store, recipe, clip).group])
        ]
        return cls(jobs, len(clips) * len(recipes) - sum(len(job.recipes) for job in jobs))

    @property
    def recipes(self) -> list[Recipe]:
        return list({recipe.key: recipe for job in self.jobs for recipe in job.recipes}.values())

    @property
    def size_bytes(self) -> int:
        return sum(job.size_bytes(recipe) for job in self.jobs for recipe in job.recipes)


def select(catalog: Catalog, splits: Sequence[str], clip_ids: Collection[str] = ()) -> list[str]:
    """The ids of the clips to work on. No `splits` or no `clip_ids` means all."""
    clips = catalog.clips.values()
    if not clips:
        raise InputError("The cache has no clips. Name a dataset: egocache extract DATA ...")
    known = {clip.split for clip in clips}
    for split in set(splits) - known:
        raise InputError(f"No clip is in split '{split}'. {suggest(split, known)}")
    return [c.id for c in clips if (c.split in splits or not splits) and (c.id in clip_ids or not clip_ids)]


def open_upstream(store: Store, recipe: Recipe, clip: Clip) -> Entry:
    """An entry that other work builds on. If it is damaged, the next extraction replaces it."""
    path = entry_path(store, recipe, clip)
    try:
        return Entry(path, recipe)
    except DamagedError as error:
        mark_damaged(store, path, clip.id, str(error))
        raise DamagedError(f"its upstream stage '{recipe.stage}' is damaged ({error}). Run extract again.") from None


def _check_inputs(catalog: Catalog, recipes: Sequence[Recipe]) -> None:
    clips = catalog.clips.values()
    for recipe in () if any(clip.media for clip in clips) else recipes:
        # A stage whose every step would be masked is a mistake, not a result.
        if "media" in recipe.reads and build(recipe).needs_media:
            raise InputError(f"Stage '{recipe.stage}' needs media, and no clip has any. Add it, and ingest again.")
    has_faces = any(clip.annotations["faces"] or "faces" in clip.detectable for clip in clips)
    if any("faces" in recipe.reads for recipe in recipes) and not has_faces:
        log.warning("No clip has face boxes, so every frame of the face stages is masked.")
