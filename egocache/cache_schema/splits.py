"""Choosing clips by their split, as `--split` does."""

from collections.abc import Sequence

from egocache.cache_schema.catalog import Catalog
from egocache.support.errors import InputError
from egocache.support.settings import suggest


def clips_in(catalog: Catalog, splits: Sequence[str]) -> list[str]:
    """The ids of the clips in these splits, or of all clips if no split is named."""
    known = {clip.split for clip in catalog.clips.values()}
    if unknown := sorted(set(splits) - known):
        raise InputError(f"No clip is in split '{unknown[0]}'. {suggest(unknown[0], known)}")
    return [clip.id for clip in catalog.clips.values() if clip.split in splits or not splits]
