"""What is missing from a cache, as one job per clip."""

from dataclasses import dataclass, field

from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import Entry
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.integrity import mark_damaged
from egocache.pipeline.extraction.job import Job, Outcome
from egocache.support.errors import DamagedError


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    reused: int
    failures: list[Outcome] = field(default_factory=list)  # entries that cannot even be tried

    @property
    def recipes(self) -> list[Recipe]:
        return list({recipe.key: recipe for job in self.jobs for recipe in job.recipes}.values())

    @property
    def size_bytes(self) -> int:
        return sum(job.size_bytes(recipe) for job in self.jobs for recipe in job.recipes)


def open_upstream(store: Store, recipe: Recipe, clip: Clip) -> Entry:
    """An entry that other work builds on. If it is damaged, the next extraction replaces it."""
    path = entry_path(store, recipe, clip)
    try:
        return Entry(path, recipe)
    except DamagedError as error:
        mark_damaged(store, path, clip.id, str(error))
        raise DamagedError(f"its upstream stage '{recipe.stage}' is damaged ({error}). Run extract again.") from None
