"""Which cache a call means."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.cache_schema.cache import Cache

if TYPE_CHECKING:
    from egocache.heads.runs.run import Run

Location = str | os.PathLike[str]
Values = Mapping[str, object]


def cache_path(cache: Location | None) -> Path:
    return Path(cache or os.environ.get("EGOCACHE_CACHE") or "cache")


def open(cache: Location | None = None) -> Cache:
    """Open a cache for reading. Here and below, the default is `$EGOCACHE_CACHE`, else `./cache`."""
    return Cache(cache_path(cache))


def run_and_cache(path: Location, cache: Location | None) -> tuple["Run", Cache]:
    from egocache.heads.runs.run import Run

    run = Run(path)
    own_cache = run.config.cache
    is_named = cache or os.environ.get("EGOCACHE_CACHE") or cache_path(None).exists()
    return run, open(cache if is_named else own_cache)
