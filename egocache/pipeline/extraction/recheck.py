"""Recomputes a sample of entries and compares them with the stored ones, which checksums cannot do."""

from difflib import SequenceMatcher

import numpy as np

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.coverage import entry_path, standing
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import IMPORTED, in_order
from egocache.cache_schema.sealed import SealedGroup
from egocache.cache_schema.upkeep.integrity import Damage, mark_damaged
from egocache.pipeline.extraction.estimate import scratch_copy
from egocache.pipeline.extraction.job import Job
from egocache.pipeline.extraction.runner import run_job
from egocache.pipeline.extraction.worker import TOLERANCES, Worker
from egocache.support.errors import EgocacheError
from egocache.support.terminal import progress

# Device and precision are not in the key, so equal means close.
_MASK_DISAGREEMENT = 0.02
_TEXT_DISAGREEMENT = 0.2  # or one row, as a token that flips can change the rest of its utterance


def recheck(cache: Cache, clip_count: int, device: str) -> tuple[int, list[Damage]]:
    """The current recipes on some clips drawn at random. Returns how many entries were compared."""
    current = in_order(map(cache.recipe, cache.stages))
    recipes = [recipe for recipe in current if not any(IMPORTED in each.files for each in recipe.lineage)]
    jobs = [
        Job(clip, cache.catalog.utterances[clip.id], ready)
        for clip in map(cache.clip, cache.catalog.clips)
        if (ready := [r for r in recipes if all(standing(cache.store, a, clip).group for a in r.lineage)])
    ]
    jobs = [jobs[index] for index in np.random.default_rng().permutation(len(jobs))[:clip_count]]
    worker, compared, damage = Worker(device), 0, []
    with scratch_copy(cache.store) as scratch, progress("Recomputing", len(jobs), "clips") as advance:
        for job in jobs:
            for outcome in run_job(scratch, worker, job):
                if outcome.result == "failed":
                    raise EgocacheError(f"Cannot recompute {outcome.stage} of clip {outcome.clip}: {outcome.cause}")
            reworded: set[str] = set()
            for recipe in job.recipes:
                if reworded & {each.key for each in recipe.lineage}:  # it had other input, so it may differ
                    continue
                paths = [entry_path(store, recipe, job.clip) for store in (cache.store, scratch)]
                entries = [Entry(path, recipe) for path in paths]
                stored, fresh = (entry.read(entry.rows_in_order, ["values"]) for entry in entries)
                precisions = [SealedGroup(path).attributes["precision"] for path in paths]
                tolerance = max(TOLERANCES.get(precision, TOLERANCES["float16"]) for precision in precisions)
                compared += 1
                if cause := _difference(stored, fresh, tolerance, is_from_media="media" in recipe.reads):
                    mark_damaged(cache.store, paths[0], job.clip.id, cause)
                    fix = cache.extract_command([recipe.name])
                    damage.append(Damage(str(paths[0]), recipe.stage, job.clip.id, cause, fix))
                elif (text := stored.columns["values"]).dtype.hasobject and (text != fresh.columns["values"]).any():
                    reworded.add(recipe.key)
            advance(1)
    return compared, damage


def _difference(stored: Steps, fresh: Steps, tolerance: float, is_from_media: bool) -> str | None:
    if not (np.array_equal(stored.track, fresh.track) and np.array_equal(stored.time_s, fresh.time_s)):
        return "recomputing gives other steps"
    if (stored.present != fresh.present).sum() > _MASK_DISAGREEMENT * len(stored.present):
        return "recomputing masks other steps"
    both = stored.present & fresh.present
    if not both.any():
        return None
    old, new = (steps.columns["values"][both].reshape(both.sum(), -1) for steps in (stored, fresh))
    if old.dtype.hasobject and is_from_media:
        changed = zip(old[old != new], new[old != new], strict=True)
        rows = sum(1 - SequenceMatcher(a=before, b=after, autojunk=False).ratio() for before, after in changed)
        return "recomputing gives other text" if rows > max(_TEXT_DISAGREEMENT * old.size, 1) else None
    if old.dtype.kind != "f":
        return None if np.array_equal(old, new) else "recomputing gives other values"
    distance, size = (np.linalg.norm(rows, axis=1).mean() for rows in (old.astype(float) - new, new.astype(float)))
    return f"recomputed values differ by {distance / (size or 1):.0%}" if distance > tolerance * size else None
