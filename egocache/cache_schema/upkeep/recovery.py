"""What can be saved when both copies of the catalog in force are damaged, or it never had a spare."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip, digest_annotations
from egocache.cache_schema.sealed import METADATA, read_attributes
from egocache.cache_schema.store import Store, subgroups
from egocache.support.errors import DamagedError


@dataclass(frozen=True)
class Recovery:
    catalog: Catalog  # the clips whose utterances are known too
    clips: dict[str, Clip]  # every record that can be read, for the digests of media that has been deleted
    is_damaged: bool = False
    sources: frozenset[str] = frozenset()  # the datasets and videos to read again


def recover(store: Store) -> Recovery:
    """The catalog in force or, if it is damaged, the latest intact one together with what is legible of it."""
    key = store.state().catalog
    with suppress(DamagedError):
        catalog = Catalog.read(store, key)
        return Recovery(catalog, catalog.clips)
    damaged, catalog = store.catalogs / str(key), _latest_intact(store)
    clips = dict(catalog.clips)
    with suppress(DamagedError, KeyError, msgspec.ValidationError):
        clips = {clip.id: clip for clip in msgspec.convert(read_attributes(damaged)["clips"], list[Clip])}
    for clip_id in catalog.clips.keys() - clips.keys():
        catalog.remove(clip_id)
    nothing = digest_annotations([], Boxes.of(), Boxes.of())
    for clip in clips.values():
        if clip.id not in catalog.clips and clip.is_plain_video and "spans" in clip.detectable:
            # The video may be gone. The next `extract` takes its utterances from the entries of detection.
            catalog.put(clip.with_annotations(clip.detected, nothing, detected={}), [])
    sources = {clip.source for clip in clips.values()}
    with suppress(OSError):  # one bad byte can end the JSON, and leave the rest legible
        for text in re.findall(rb'"source": ("[^\n]*"),\n', (damaged / METADATA).read_bytes()):
            with suppress(ValueError):
                sources.add(json.loads(text))
    return Recovery(catalog, clips, is_damaged=True, sources=frozenset(sources))


def _latest_intact(store: Store) -> Catalog:
    for path in sorted(subgroups(store.catalogs), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        with suppress(DamagedError):
            return Catalog.read(store, path.name)
    return Catalog()
