"""Checks the datasets of a catalog that does not list their annotation files, as early catalogs do not.

Such a dataset is read and compared with the catalog. The result is kept in the user's own cache folder, so later
commands only look at the files' times, and the cache itself is not written to.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import digest_annotations
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.watching import WatchedFiles
from egocache.pipeline.sources.base import Reading
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.files import write_atomically
from egocache.support.terminal import log


def watch_every_dataset(cache: Reader) -> None:
    """Adds to `cache.watched` each dataset within reach that it lacks."""
    clips = cache.stored_catalog.clips.values()
    roots = {clip.source for clip in clips if not (clip.media and clip.media.is_segment)} - cache.watched.keys()
    for root in filter(os.path.isdir, roots):
        note = user_cache_path("egocache") / "datasets" / digest_json([cache.catalog_key, root])
        with suppress(OSError, msgspec.DecodeError):
            if not (files := msgspec.json.decode(note.read_bytes(), type=WatchedFiles)).changes():
                cache.watched[root] = files
                continue
        try:
            compared = _compare(cache, Path(root))
        except (InputError, OSError) as error:
            log.warning("The cache cannot be checked against its dataset. %s", error)
            continue
        if compared:
            cache.watched[root] = compared
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(note, msgspec.json.encode(compared))


def _compare(cache: Reader, root: Path) -> WatchedFiles | None:
    """The dataset's files as they are. If the catalog differs from them, the likely ones count as changed."""
    from egocache.pipeline.sources.finding import read_datasets  # most caches never need the sources

    files = None
    for path in [root, *sorted(root.glob("v?/annotations*"))]:  # any of an Ego4D download's may have been ingested
        for reading in read_datasets(path):
            if reading.root == root and _agrees(cache.stored_catalog, reading):
                return WatchedFiles.of(path, reading.depends_on)
            if reading.root == root:
                files = files or WatchedFiles.of(path, reading.depends_on)
    if files:
        written_ns = (cache.store.catalogs / str(cache.catalog_key)).stat().st_mtime_ns
        newer = [file for file in files.found if Path(file).stat().st_mtime_ns > written_ns]
        files.found.update(dict.fromkeys(newer or files.found, ("", "")))
    return files


def _agrees(catalog: Catalog, reading: Reading) -> bool:
    stored = {clip.id: clip for clip in catalog.clips.values() if clip.source == str(reading.root)}
    read = {clip.id: clip for clip in reading.clips}
    if stored.keys() - read.keys() or (read.keys() - catalog.clips.keys() and not reading.partial_download):
        return False
    for clip in stored.values():
        source = read[clip.id]
        digests = digest_annotations(source.utterances, source.faces, source.bodies)
        with_detections = clip.with_annotations(digests.keys() - clip.detected.keys(), digests, clip.detected)
        has_same_labels = "spans" in clip.detected or set(catalog.utterances[clip.id]) == set(source.utterances)
        if not (
            (clip.split, clip.group, clip.wearer) == (source.split, source.group, source.wearer)
            and set(clip.detected) <= set(source.detectable)
            and clip.annotations == with_detections.annotations
            and has_same_labels
        ):
            return False
    return True
