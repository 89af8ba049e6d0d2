"""Finding the cache that a run was trained from, or a moved copy of it."""

from contextlib import suppress
from itertools import product
from pathlib import Path

from egocache.cache_schema.dataset import select
from egocache.cache_schema.leaks import recognised
from egocache.cache_schema.reader import Reader
from egocache.heads.runs.run import Run
from egocache.heads.training.setup import digest_data, split_for_tuning
from egocache.support.errors import InputError


def find_own_cache(run: Run, default: Path) -> Path | None:
    """Looks beside the run, as after a move of the whole project; where the cache was at training; and at `default`."""
    first, beside = Path(run.config.cache), (run.path.resolve() / run.config.cache_from_run).resolve()
    if beside != first.resolve() and is_copy_of_own_data(run, beside):
        return beside
    with suppress(InputError):  # there is no cache
        # In its own place a cache may have been corrected or extended since, so one of the training clips is enough.
        if recognised(run.seen, Reader(first).stored_catalog.clips.values()):
            return first
    return default if is_copy_of_own_data(run, default) else None


def is_copy_of_own_data(run: Run, path: Path) -> bool:
    """Whether a cache has the very utterances, labels and media that the run was trained on."""
    config, seen, clips = run.config, run.seen, set(run.seen.clips)
    try:
        cache = Reader(path)
        cache.catalog = cache.stored_catalog  # edited annotation files are refused later, if this cache is chosen
        examples = select(cache, "train", labelled=True, unknown_speakers=config.settings["unknown_speakers"])
        examples = [example for example in examples if example.clip in clips]
        other_groups = {clip.group for clip in cache.catalog.clips.values()} - set(seen.groups)
        parts = split_for_tuning(cache, examples, seen.learned_groups, other_groups)
    except InputError:
        return False
    # Only the head's code knows whether it reads turns or words, and that code is not run here.
    ways = product((False, True), repeat=2)
    return any(digest_data(cache, parts, run.recipes.values(), *way) == config.data for way in ways)
