"""Copying a cache to and from object storage."""

from collections.abc import Sequence

from egocache.api.opening import Location, cache_path, open
from egocache.cache_schema.store import Store
from egocache.exchange.sharing.folder import Folder
from egocache.exchange.sharing.transfer import TransferReport, open_url, transfer


def push(
    url: str,
    *,
    stages: Sequence[str] = (),
    splits: Sequence[str] = (),
    replace: bool = False,
    cache: Location | None = None,
) -> TransferReport:
    """Copy to `url` (`s3://`, `gs://` or `file://`) what it lacks of the cache. If it is interrupted, run it again.

    Args:
        stages: only these stages' features, as `name` or `name@key`, with what they build on.
        splits: only these splits' features. The catalog, with every split's labels, is always copied whole.
        replace: where the destination has other versions of clips, or other current recipes, give it the source's.
    """
    source = open(cache)
    source.refuse_changed_files()
    with open_url(url, for_writing=True) as destination:
        return transfer(Folder(source.store), destination, stages, splits, replace)


def pull(
    url: str,
    *,
    stages: Sequence[str] = (),
    splits: Sequence[str] = (),
    replace: bool = False,
    cache: Location | None = None,
) -> TransferReport:
    """Copy from `url` what the cache lacks, making the cache if need be. The options are those of `push`."""
    destination = Folder(Store(cache_path(cache)))
    with open_url(url, for_writing=False) as source:
        return transfer(source, destination, stages, splits, replace)
