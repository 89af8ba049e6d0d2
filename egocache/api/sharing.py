"""Copying a cache to and from object storage."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import unquote, urlsplit

from egocache.api.opening import Location, cache_path, open
from egocache.cache_schema.store import Store
from egocache.exchange.transfer import Folder, TransferReport, transfer
from egocache.support.errors import InputError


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
    with _open_url(url, for_writing=True) as destination:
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
    with _open_url(url, for_writing=False) as source:
        return transfer(source, Folder(Store(cache_path(cache))), stages, splits, replace)


def _open_url(url: str, for_writing: bool) -> AbstractContextManager[Folder]:
    """A URL that is refused is not repeated, since it may hold a secret."""
    if re.fullmatch(r"file://(localhost)?/[^?#]*", url):
        return nullcontext(Folder(Store(unquote(urlsplit(url).path))))
    if not re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?#]*)?", url):
        raise InputError("Give s3://BUCKET/PATH, gs://BUCKET/PATH or file:///PATH, with no password or query in it.")
    from egocache.exchange.bucket import open_bucket  # slow to import

    return open_bucket(url.rstrip("/"), for_writing)
