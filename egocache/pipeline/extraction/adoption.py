"""Which detection a clip needs, and how its results become that clip's boxes and utterances.

Only what a clip's source leaves open is ever filled in. From then on, stages cannot tell detected from given.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import cast

from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.catalog import Catalog, write_boxes
from egocache.cache_schema.clip import DETECTION_STAGES, Clip, digest_annotations
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Facet, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.defaults import restored_settings
from egocache.pipeline.extraction.graph import STAGES, resolve
from egocache.pipeline.extraction.plan import Job, Plan, open_upstream
from egocache.pipeline.media.container import stated_duration_s
from egocache.pipeline.stage.detection import boxes_in
from egocache.support.errors import DamagedError, InputError, MediaError

Finders = dict[Facet, Recipe]  # the recipe whose entry gives each of a clip's facets

_FINDS: dict[str, Facet] = {"faces": "faces", "speaker-faces": "faces", "speakers": "spans"}
_NEEDS: dict[Facet, Facet] = {"spans": "spans", "text": "spans", "faces": "faces", "bodies": "faces"}


class Detectors:
    """The detection that one extraction calls for.

    Detection decides every other entry of a clip, so its settings last: the cache's current ones apply unless its
    stages are named or set.
    """

    def __init__(self, store: Store, recipes: Sequence[Recipe], settings: Mapping[str, object]) -> None:
        if strays := [key for key in settings if key.partition(".")[0] not in DETECTION_STAGES]:
            raise InputError(f"--set {strays[0]} is not a setting of detection ({', '.join(DETECTION_STAGES)}).")
        self.features = in_order(recipe for recipe in recipes if recipe.stage not in _FINDS)
        self._wanted = {_FINDS[recipe.stage] for recipe in recipes if recipe.stage in _FINDS}
        self._wanted |= {_NEEDS[facet] for recipe in self.features for facet in recipe.reads if facet in _NEEDS}
        self._settings = _settings_of([*_current(store), *in_order(recipes)]) | dict(settings)
        if settings:
            resolve(_FINDS, self._settings)  # a mistake is refused even if no clip needs detection

    def finders(self, catalog: Catalog, clip_ids: Iterable[str]) -> dict[str, Finders]:
        """For those of these clips that need any detection."""
        return {clip_id: own for clip_id in clip_ids if (own := self._finders_for(catalog.clips[clip_id]))}

    def _finders_for(self, clip: Clip) -> Finders:
        wanted = self._wanted & {*clip.detectable}
        if "spans" not in clip.detectable:
            return {"faces": self._recipes["speaker-faces"]} if wanted else {}
        faces: Finders = {"faces": self._recipes["faces"]} if "faces" in clip.detectable and wanted else {}
        if "spans" in wanted or (faces and "spans" in clip.detected):  # speakers are named after the faces
            return faces | {"spans": self._recipes["speakers" if faces else "speakers of given boxes"]}
        return faces

    @cached_property
    def _recipes(self) -> dict[str, Recipe]:
        detected, given = (
            dict(zip(_FINDS, resolve(_FINDS, self._settings | {"speakers.boxes": boxes}), strict=True))
            for boxes in ("detected", "given")
        )
        return detected | {"speakers of given boxes": given["speakers"]}


def _current(store: Store) -> Iterable[Recipe]:
    for stage, key in () if store.is_unused() else store.state().current.items():
        if stage in DETECTION_STAGES:
            with suppress(DamagedError):
                yield store.read_recipe(store.features / stage / key)


def _settings_of(recipes: Iterable[Recipe]) -> dict[str, object]:
    return {
        f"{recipe.stage}.{key}": value
        for recipe in recipes
        if recipe.stage in DETECTION_STAGES
        for key, value in restored_settings(recipe, STAGES.find(recipe.stage).Settings).items()
        if key in STAGES.find(recipe.stage).Settings.model_fields
    }


def plan_detection(store: Store, catalog: Catalog, finders: Mapping[str, Finders]) -> Plan:
    """`finders` is by clip."""
    jobs, reused = [], 0
    for clip_id, own in finders.items():
        clip, recipes = catalog.clips[clip_id], in_order(own.values())
        if missing := [recipe for recipe in recipes if not standing(store, recipe, clip).group]:
            jobs.append(Job(clip, catalog.utterances[clip_id], missing, _length_s(clip)))
        reused += len(recipes) - len(missing)
    return Plan(jobs, reused)


def _length_s(clip: Clip) -> float:
    with suppress(MediaError):  # the job will report it
        return stated_duration_s(clip.media) if clip.media else 0
    return 0


def is_adopted(clip: Clip, finders: Finders) -> bool:
    return all(clip.detected.get(facet) == recipe.entry_key(clip.facets) for facet, recipe in finders.items())


def adopt(catalog: Catalog, clip: Clip, finders: Finders, entries: Store, store: Store, workspace: Path) -> None:
    """Put the clip in the catalog with what was found, which is read from `entries`. Its boxes go into `store`."""
    found = {facet: open_upstream(entries, recipe, clip) for facet, recipe in finders.items()}
    utterances = catalog.utterances[clip.id]
    if "spans" in found:
        utterances = [Utterance(span) for span in cast(list[Span], found["spans"].tracks)]
    boxes = boxes_in(found["faces"]) if "faces" in found else Boxes.of()
    digests = digest_annotations(utterances, boxes, Boxes.of())
    write_boxes(store, workspace, digests["faces"], boxes)
    keys = {facet: recipe.entry_key(clip.facets) for facet, recipe in finders.items()}
    catalog.put(clip.with_annotations(finders, digests, detected=clip.detected | keys), utterances)


def forget(catalog: Catalog, clip: Clip) -> None:
    """Put the clip in the catalog with only what was given."""
    nothing = digest_annotations([], Boxes.of(), Boxes.of())
    utterances = [] if "spans" in clip.detected else catalog.utterances[clip.id]
    catalog.put(clip.with_annotations(clip.detected, nothing, detected={}), utterances)
