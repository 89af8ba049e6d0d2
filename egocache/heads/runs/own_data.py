"""Finding the cache that a run was trained from, or a moved copy of it."""

from collections.abc import Iterable
from pathlib import Path

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.leaks import recognised
from egocache.cache_schema.store import Store
from egocache.heads.runs.run import Run
from egocache.support.digests import digest_json
from egocache.support.errors import InputError


def digest_labels(catalog: Catalog, clips: Iterable[str]) -> str:
    return digest_json([[(span, label) for span, _, label in catalog.utterances[clip]] for clip in sorted(clips)])


def find_own_cache(run: Run, default: Path) -> Path | None:
    """Looks beside the run, as after a move of the whole project; where the cache was at training; and at `default`."""
    config = run.config
    if config.cache_from_run and is_copy_of_own_data(run, beside := (run.path.resolve() / config.cache_from_run)):
        return beside.resolve()
    # In its own place a cache may have been corrected or extended since, so one of the training clips is enough.
    if recognised(run.seen, _catalog_at(Path(config.cache)).clips.values()):
        return Path(config.cache)
    return default if is_copy_of_own_data(run, default) else None


def is_copy_of_own_data(run: Run, path: Path) -> bool:
    """Whether a cache has all of the run's training clips, with the same labels if the run recorded those."""
    catalog, config, seen = _catalog_at(path), run.config, run.seen
    clips = config.clips or seen.clips
    has_clips = {clip.id for clip in recognised(seen, catalog.clips.values())}.issuperset(clips)
    return has_clips and config.labels in ("", digest_labels(catalog, clips))


def _catalog_at(path: Path) -> Catalog:
    """An empty one where there is no cache."""
    store = Store(path)
    try:
        state = store.state()
    except InputError:
        return Catalog()
    return Catalog.read(store, state.catalog)
