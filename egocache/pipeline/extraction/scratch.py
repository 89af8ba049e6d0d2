"""A throwaway cache with another's catalog, for trial runs that must leave the real one as it is."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from egocache.cache_schema.store import Store, subgroups


@contextmanager
def scratch_copy(store: Store) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="egocache-") as folder:
        scratch = Store(folder)
        scratch.create()
        if not store.is_unused() and (key := store.state().catalog):
            shutil.copytree(store.catalogs / key, scratch.catalogs / key)
            scratch.ensure_group(scratch.boxes)
            for path in subgroups(store.boxes):
                (scratch.boxes / path.name).symlink_to(path)
            with scratch.changing_state() as state:
                state.catalog = key
        yield scratch
