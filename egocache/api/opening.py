"""Which cache a call means."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.cache_schema.cache import Cache
from egocache.pipeline.sources.ingest import watch_every_dataset
from egocache.support.errors import InputError

if TYPE_CHECKING:
    from egocache.heads.runs.run import Run

Location = str | os.PathLike[str]
Values = Mapping[str, object]


def cache_path(cache: Location | None) -> Path:
    return Path(cache or os.environ.get("EGOCACHE_CACHE") or "cache")


def open(cache: Location | None = None) -> Cache:
    """Open a cache for reading. The default is `$EGOCACHE_CACHE`, else `./cache`."""
    opened = Cache(cache_path(cache))
    watch_every_dataset(opened)
    return opened


def runs_and_cache(
    paths: Sequence[Location], cache: Location | None, trust_code: bool = False
) -> tuple[list["Run"], Cache]:
    """The runs, and the cache to score them on: the one that is named, or else the one with their own data."""
    from egocache.heads.runs.run import Run
    from egocache.heads.training.own_data import find_own_cache, is_copy_of_own_data

    runs = [Run(path, trust_code) for path in paths]
    if cache or not runs:
        return runs, open(cache)
    default = cache_path(None)
    # $EGOCACHE_CACHE may be an order or a standing default, so it is never taken over a run's own data unasked.
    chosen = from_environment = default if os.environ.get("EGOCACHE_CACHE") else None
    for run in runs:
        own = find_own_cache(run, default) or from_environment
        if not own:
            raise InputError(
                f"{run.path} was trained from {run.config.cache}, and that data is neither there nor in {default}. "
                "Name its new place, or other data to score, with --cache."
            )
        chosen = chosen or own
        if own.resolve() != chosen.resolve() and not is_copy_of_own_data(run, chosen):
            raise InputError(
                f"{run.path} was trained from {own}, and {chosen} holds other data. Say which to score with --cache."
            )
    return runs, open(chosen)
