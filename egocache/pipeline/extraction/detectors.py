"""Chooses the stages that find the boxes and utterances which a clip lacks, and puts their results in the catalog.

Detection decides every other entry of a clip, so the cache's current detectors and their settings apply until others
are named or set. Only what a clip's source leaves open is filled in. Stages cannot tell detected from given.
"""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast

from egocache.cache_schema.annotations import Boxes, Facet, Span
from egocache.cache_schema.catalog import Catalog, refresh, write_boxes
from egocache.cache_schema.clip import Clip, digest_annotations
from egocache.cache_schema.recipe import Detects, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.detection.subtitles import detected_utterances
from egocache.pipeline.extraction.graph import STAGES, Graph, reference_of, values_of
from egocache.pipeline.extraction.job import open_upstream
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.pipeline.stage.detection import WithGivenBoxes, boxes_in
from egocache.support.errors import InputError
from egocache.support.registry import CODE, is_file_reference, neighbours_of
from egocache.support.settings import StageSettings, suggest
from egocache.support.trust import is_trusted

Finders = dict[Facet, Recipe]  # the recipe whose entry gives each of a clip's facets


class Detectors:
    """The detectors of one extraction. No stage is set up until a clip needs one, or a setting must be checked.

    Args:
        in_use: the cache's current detection recipes.
        named: the detectors that the request names.
        settings: each must be for a detector, or for one of the request's `other_stages`.
    """

    def __init__(
        self, in_use: Sequence[Recipe], named: Sequence[Recipe], settings: StageSettings, other_stages: Collection[str]
    ) -> None:
        self._named, self._settings, self._graph = named, settings, functools.cache(self._make_graph)
        # The user's own detector stays until another of its kind is named, even if it has a built-in one's name.
        replaced = {recipe.traits.detects for recipe in named}
        staying = in_order(recipe for recipe in in_use if recipe.traits.detects not in {*replaced, None})
        self._own = [recipe for recipe in staying if CODE in recipe.files and recipe.traits.detects not in replaced]
        built_in = [recipe for recipe in in_use if CODE not in recipe.files]
        self._recipes = {recipe.stage: recipe for recipe in [*built_in, *in_order(named), *self._own, *named]}
        for name in settings:
            if name not in (known := {*other_stages, *self._graph(has_given_boxes=False).stages}):
                raise InputError(f"--set names '{name}', which is not a stage of this run. {suggest(name, known)}")

    def finders(self, clip: Clip, wanted: Collection[Facet]) -> Finders:
        """The detectors for those of the wanted facets that the clip's source leaves open."""
        if not {*wanted} & {*clip.detectable}:
            return {}
        graph = self._graph(has_given_boxes="faces" not in clip.detectable)
        if "spans" not in clip.detectable:
            return {"faces": graph.recipe(self._chosen["named faces"])}
        finders: Finders = {"faces": graph.recipe(self._chosen["faces"])} if "faces" in clip.detectable else {}
        if "spans" in wanted or "spans" in clip.detected:  # speakers are named after the faces
            finders["spans"] = graph.recipe(self._chosen["utterances"])
        return finders

    @functools.cached_property
    def _chosen(self) -> dict[Detects, str]:
        own_last = sorted([*self._own, *self._named], key=lambda recipe: CODE in recipe.files)
        return _built_in() | {recipe.traits.detects: recipe.stage for recipe in own_last if recipe.traits.detects}

    def _make_graph(self, has_given_boxes: bool) -> Graph:
        # Anyone who can write to a cache can put a recipe there, so its file runs only if this user has run it before.
        for file in map(Path, filter(is_file_reference, map(reference_of, self._own))):
            if not (file.is_file() and is_trusted([file, *neighbours_of(file).values()])):
                raise InputError(
                    f"This cache's detection uses {file}, which is missing, has changed, or is new to you. To run it, "
                    "name it with --stage. To stop using it, name a built-in detector instead."
                )
        references = {name: name for name in self._chosen.values()}
        references |= {name: reference_of(recipe) for name, recipe in self._recipes.items()}
        settings = dict(self._settings)
        for name, reference in references.items():
            values = (values_of(self._recipes[name]) if name in self._recipes else {}) | settings.get(name, {})
            chosen_by_clip = WithGivenBoxes.values_in(STAGES.find(reference).Settings)
            settings[name] = {key: value for key, value in values.items() if key not in chosen_by_clip}
        stages = [RequestedStage(reference) for reference in references.values()]
        request = Request(stages, settings=settings, marked=[WithGivenBoxes] if has_given_boxes else [])
        return Graph(request, substitutes={name: self._chosen[detects] for detects, name in _built_in().items()})


def _built_in() -> dict[Detects, str]:
    return {kind.detects: name for name, kind in STAGES.built_in().items() if kind.detects}


def adopt(catalog: Catalog, clip: Clip, finders: Finders, entries: Store, store: Store, workspace: Path) -> None:
    """Put the clip in the catalog with what was found, which is read from `entries`. Its boxes go into `store`."""
    found = {facet: open_upstream(entries, recipe, clip) for facet, recipe in finders.items()}
    utterances = catalog.utterances[clip.id]
    if "spans" in found:
        utterances = detected_utterances(cast(list[Span], found["spans"].tracks), utterances)
    boxes = boxes_in(found["faces"]) if "faces" in found else Boxes.of()
    digests = digest_annotations(utterances, boxes, Boxes.of())
    write_boxes(store, workspace, digests["faces"], boxes)
    detected = clip.detected | {facet: recipe.entry_key(clip.facets) for facet, recipe in finders.items()}
    catalog.put(clip.with_annotations(finders, digests, detected=detected), utterances)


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
                    earlier = catalog.utterances[clip_id]
                    given = detected_utterances([], earlier) if "spans" in clip.detected else earlier
                    digests = digest_annotations(given, Boxes.of(), Boxes.of())
                    catalog.put(clip.with_annotations(clip.detected, digests, detected={}), given)
            state.catalog = catalog.write(store, workspace)
    return catalog
