"""How what a detector found becomes a clip's boxes and utterances.

Only what a clip's source leaves open is ever filled in. From then on, stages cannot tell detected from given.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from egocache.cache_schema.annotations import Boxes, Facet, Span, Utterance
from egocache.cache_schema.catalog import Catalog, refresh, write_boxes
from egocache.cache_schema.clip import Clip, digest_annotations
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.detectors import Finders
from egocache.pipeline.extraction.job import Outcome
from egocache.pipeline.extraction.plan import open_upstream
from egocache.pipeline.stage.detection import boxes_in
from egocache.support.errors import DamagedError


def fresh_catalog(store: Store, workspace: Path) -> Catalog:
    """With the media as it is now, and without what was detected in media that has since been replaced."""
    catalog = Catalog.read(store, store.state().catalog)
    clips = refresh(list(catalog.clips.values()))
    if touched := {clip.id for clip in clips if clip != catalog.clips[clip.id] or clip.has_stale_detections}:
        with store.changing_state() as state:
            catalog = Catalog.read(store, state.catalog)
            for clip_id in touched & catalog.clips.keys():
                clip = catalog.clips[clip_id] = catalog.clips[clip_id].refreshed()
                if clip.has_stale_detections:
                    _forget(catalog, clip)
            state.catalog = catalog.write(store, workspace)
    return catalog


def adopt_all(
    catalog: Catalog, finders: Mapping[str, Finders], entries: Store, store: Store, workspace: Path
) -> list[Outcome]:
    """`adopt` for each clip in `finders`, in both `catalog` and the store's own. Returns the failures."""
    clips = [catalog.clips[clip_id] for clip_id in finders]
    pending = [clip for clip in clips if not _entry_keys(clip, finders[clip.id]).items() <= clip.detected.items()]
    failures: list[Outcome] = []
    if not pending:
        return failures
    with store.changing_state() as state:
        latest = Catalog.read(store, state.catalog)
        for clip in pending:
            own = finders[clip.id]
            try:
                adopt(catalog, clip, own, entries, store, workspace)
            except DamagedError as error:
                failures.append(Outcome(next(iter(own.values())).stage, clip.id, "failed", str(error)))
            if latest.clips.get(clip.id) == clip:  # an ingest that ran meanwhile has the last word, on labels too
                latest.put(catalog.clips[clip.id], (catalog if "spans" in own else latest).utterances[clip.id])
        state.catalog = latest.write(store, workspace)
    return failures


def adopt(catalog: Catalog, clip: Clip, finders: Finders, entries: Store, store: Store, workspace: Path) -> None:
    """Put the clip in the catalog with what was found, which is read from `entries`. Its boxes go into `store`."""
    found = {facet: open_upstream(entries, recipe, clip) for facet, recipe in finders.items()}
    utterances = catalog.utterances[clip.id]
    if "spans" in found:
        utterances = [Utterance(span) for span in cast(list[Span], found["spans"].tracks)]
    boxes = boxes_in(found["faces"]) if "faces" in found else Boxes.of()
    digests = digest_annotations(utterances, boxes, Boxes.of())
    write_boxes(store, workspace, digests["faces"], boxes)
    catalog.put(
        clip.with_annotations(finders, digests, detected=clip.detected | _entry_keys(clip, finders)), utterances
    )


def _forget(catalog: Catalog, clip: Clip) -> None:
    """Put the clip in the catalog with only what was given."""
    nothing = digest_annotations([], Boxes.of(), Boxes.of())
    utterances = [] if "spans" in clip.detected else catalog.utterances[clip.id]
    catalog.put(clip.with_annotations(clip.detected, nothing, detected={}), utterances)


def _entry_keys(clip: Clip, finders: Finders) -> dict[Facet, str]:
    return {facet: recipe.entry_key(clip.facets) for facet, recipe in finders.items()}
