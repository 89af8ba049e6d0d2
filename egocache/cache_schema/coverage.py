"""Whether a clip's entry can be read and, if not, why."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from egocache.cache_schema.clip import Clip
from egocache.cache_schema.recipe import IMPORTED, Recipe
from egocache.cache_schema.sealed import SealedGroup
from egocache.cache_schema.store import Store, subgroups
from egocache.cache_schema.timing import GRID_HZ
from egocache.support.digests import remembered_digest
from egocache.support.errors import DamagedError
from egocache.support.registry import CODE

Condition = Literal["ready", "absent", "stale", "failed", "damaged"]

_FACET_WORDS = {
    "media": "video",
    "framing": "way of cropping",
    "picture": "way of decoding the picture",
    "sound": "sound or way of decoding it",
    "spans": "utterances",
    "faces": "face boxes",
    "bodies": "body boxes",
}


@dataclass(frozen=True)
class Standing:
    condition: Condition
    reason: str = ""
    group: SealedGroup | None = None  # when ready


def entry_path(store: Store, recipe: Recipe, clip: Clip) -> Path:
    return store.recipe_path(recipe) / recipe.entry_key(clip.facets)


def standing(store: Store, recipe: Recipe, clip: Clip) -> Standing:
    """Whether one entry can be read. To be quick it checks file sizes only, and calls a stale entry absent."""
    path = entry_path(store, recipe, clip)
    failure = store.failure(path.name)
    if not path.exists():
        return Standing("failed", failure.cause) if failure else Standing("absent", "not extracted")
    if failure and failure.damaged:
        return Standing("damaged", failure.cause)
    try:
        group = SealedGroup(path)
        group.check_sizes()
    except DamagedError as error:
        return Standing("damaged", str(error))
    return Standing("ready", group=group)


def coverage(store: Store, recipe: Recipe, clips: Iterable[Clip]) -> dict[str, Standing]:
    """Each clip's standing. One that has an entry for earlier inputs or another recipe is stale."""
    by_id = {clip.id: clip for clip in clips}
    standings = {clip.id: standing(store, recipe, clip) for clip in by_id.values()}
    absent = {clip: by_id[clip] for clip, found in standings.items() if found.condition == "absent"}
    if not absent:
        return standings
    for other, clip in product(store.recipes(recipe.stage), absent.values()):
        if entry_path(store, other, clip).exists():
            standings[clip.id] = Standing("stale", "; ".join(recipe.changes_from(other)))
    earlier = []
    for path in set(subgroups(store.recipe_path(recipe))) - {s.group.path for s in standings.values() if s.group}:
        with suppress(DamagedError):
            earlier.append(SealedGroup(path).attributes)
    for entry in sorted(earlier, key=lambda attributes: attributes["created"]):  # the latest has the last word
        if entry["clip"] in absent:
            before, now = entry["inputs"], recipe.inputs(absent[entry["clip"]].facets)
            changed = [_FACET_WORDS.get(facet, facet) for facet in before | now if before.get(facet) != now.get(facet)]
            standings[entry["clip"]] = Standing("stale", " and ".join(changed) + " changed")
    return standings


def why_outdated(store: Store, recipe: Recipe) -> str | None:
    """What makes a whole recipe out of date, if it is or builds on a user's stage."""
    for source in (each for each in recipe.lineage if CODE in each.files and IMPORTED not in each.files):
        for path in (Path(str(place)) for key, place in source.locations.items() if key != CODE):
            with suppress(OSError):  # a side file that is out of reach is no change
                if path.is_file() and remembered_digest(path) not in source.files.values():
                    return f"{path} has changed"
        if _has_wrong_rate(store, source):
            return f"{source.name} holds more steps a second than it states"
    return None


def _has_wrong_rate(store: Store, recipe: Recipe) -> bool:
    """The first release, whose recipes declare no traits, stored every frame whatever rate a face stage stated."""
    if recipe.declared or "max_gap_s" not in recipe.settings or recipe.rate_hz == GRID_HZ:
        return False
    for path in subgroups(store.recipe_path(recipe)):
        with suppress(DamagedError):
            track, time_s = map(SealedGroup(path).read, ("track", "time"))
            if (gaps_s := np.diff(np.sort(time_s[track == 0]))).size:
                return bool(np.median(gaps_s) * (recipe.rate_hz or 0) < 0.99)
    return False
