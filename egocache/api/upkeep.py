"""Looking after a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, overload

from egocache.api.opening import Location, cache_path, open
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.garbage import GarbageReport, collect, collect_predictions
from egocache.cache_schema.upkeep.integrity import Damage, find_damage
from egocache.cache_schema.upkeep.status import Status
from egocache.cache_schema.upkeep.status import status as status_of


@overload
def status(cache: Location | None = None, *, predictions: Literal[False] = False) -> Status: ...
@overload
def status(cache: Location | None = None, *, predictions: bool) -> Status | GarbageReport: ...
def status(cache: Location | None = None, *, predictions: bool = False) -> Status | GarbageReport:
    """Coverage, size and settings of every recipe, why any clip is not ready, and which annotation files changed.

    With `predictions`, list instead the videos whose boxes, words and features `predict` keeps for this user.
    """
    return collect_predictions() if predictions else status_of(open(cache))


def use(recipe: str, cache: Location | None = None) -> None:
    """Make `stage@key` the recipe that readers get by that stage's name."""
    opened = open(cache)
    opened.store.choose([opened.recipe(recipe)])


@dataclass(frozen=True)
class Verification:
    checked: int
    recomputed: int
    damaged: list[Damage]

    def describe(self) -> str:
        lines = [f"Damaged: {d.what}{f' of clip {d.clip}' if d.clip else ''}: {d.cause}" for d in self.damaged]
        lines += [f"Checked {self.checked:,} entries, recomputed {self.recomputed:,}: {len(self.damaged):,} damaged."]
        lines += dict.fromkeys(f"To repair: {damage.mend}" for damage in self.damaged)
        return "\n".join(lines)


def verify(cache: Location | None = None, *, recompute: int = 0, device: str = "auto") -> Verification:
    """Check every checksum, and recompute that many clips to compare. `extract` repairs what is found."""
    checked, damaged = find_damage(Store(cache_path(cache)))
    recomputed = 0
    if recompute > 0:
        from egocache.pipeline.extraction.recheck import recheck

        recomputed, differing = recheck(open(cache), recompute, device)
        damaged += differing
    return Verification(checked, recomputed, damaged)


def gc(
    cache: Location | None = None,
    *,
    delete: bool = False,
    old_recipes: bool = False,
    forget_missing_runs: bool = False,
    remove: Sequence[str] = (),
    predictions: bool = False,
) -> GarbageReport:
    """List abandoned files and superseded entries and, with `delete`, remove them.

    What cannot be made again, or may be wanted by another dataset or user, is spared unless `remove` names it.

    Args:
        old_recipes: also recipes that are not current and that no known run uses.
        forget_missing_runs: stop protecting your runs whose folders are no longer where they were trained.
        remove: recipes (`stage@key`) to remove whole, and clips whose unused entries need not be spared.
        predictions: work on what `predict` keeps, instead of a cache. `remove` then picks videos.
    """
    names = [remove] if isinstance(remove, str) else remove
    if predictions:
        return collect_predictions(names, delete)
    opened = open(cache)
    opened.refuse_changed_files()  # the next ingest may want what looks unused now
    return collect(opened.store, names, delete=delete, old_recipes=old_recipes, forget_missing_runs=forget_missing_runs)
