"""Which stages find the boxes and utterances that a clip lacks.

Detection decides every other entry of a clip, so a choice of detector and its settings last: the cache's current
ones apply unless others are named or set.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.traits import Detects
from egocache.pipeline.extraction.graph import STAGES, Graph, reference_of, values_of
from egocache.pipeline.stage.detection import WithGivenBoxes
from egocache.support.errors import InputError
from egocache.support.registry import CODE, is_file_reference, name_of
from egocache.support.settings import StageSettings
from egocache.support.trust import is_trusted

Finders = dict[Facet, Recipe]  # the recipe whose entry gives each of a clip's facets

# What must be detected for a stage that reads each facet, and what each kind of detector supplies.
_NEEDS: dict[str, Facet] = {"spans": "spans", "text": "spans", "faces": "faces", "bodies": "faces"}
_SUPPLIES: dict[str, Facet] = {"utterances": "spans", "faces": "faces", "named faces": "faces"}


def facets_to_detect(recipes: Sequence[Recipe]) -> set[Facet]:
    """Those that the detectors among these recipes supply, and that the other recipes read."""
    supplied = {_SUPPLIES[recipe.traits.detects] for recipe in recipes if recipe.traits.detects}
    features = in_order(recipe for recipe in recipes if not recipe.traits.detects)
    return supplied | {_NEEDS[facet] for recipe in features for facet in recipe.reads if facet in _NEEDS}


class Detectors:
    """The detectors of one extraction.

    Args:
        in_use: the cache's current detection recipes.
        named: the detectors that the request names.
        settings: those of the request that no other stage takes.
    """

    def __init__(self, in_use: Sequence[Recipe], named: Sequence[Recipe], settings: StageSettings) -> None:
        self._named, self._settings = named, settings
        # The user's own detector stays until another of its kind is named, even if it has a built-in one's name.
        replaced = {recipe.traits.detects for recipe in named}
        staying = in_order(recipe for recipe in in_use if recipe.traits.detects not in {*replaced, None})
        self._lasting = [r for r in staying if CODE in r.files and r.traits.detects not in replaced]
        built_in = [recipe for recipe in in_use if CODE not in recipe.files]
        self._recipes = {recipe.stage: recipe for recipe in [*built_in, *in_order(named), *self._lasting, *named]}

    @property
    def names(self) -> set[str]:
        """The stages that detection may run. Asking for them checks their settings."""
        return self._with_detected_boxes.names_in_use

    def finders(self, clip: Clip, wanted: Collection[Facet]) -> Finders:
        """The detectors for those of the wanted facets that the clip's source leaves open."""
        lacking = {*wanted} & {*clip.detectable}
        if not lacking:
            return {}
        graph = self._with_detected_boxes if "faces" in clip.detectable else self._with_given_boxes
        if "spans" not in clip.detectable:
            return {"faces": graph.recipe(self._chosen["named faces"])}
        finders: Finders = {"faces": graph.recipe(self._chosen["faces"])} if "faces" in clip.detectable else {}
        if "spans" in lacking or "spans" in clip.detected:  # speakers are named after the faces
            finders["spans"] = graph.recipe(self._chosen["utterances"])
        return finders

    @cached_property
    def _defaults(self) -> dict[Detects, str]:
        return {kind.detects: name for name, kind in STAGES.built_in().items() if kind.detects}

    @cached_property
    def _chosen(self) -> dict[Detects, str]:
        own_last = sorted([*self._lasting, *self._named], key=lambda recipe: CODE in recipe.files)
        return self._defaults | {recipe.traits.detects: recipe.stage for recipe in own_last if recipe.traits.detects}

    @cached_property
    def _with_detected_boxes(self) -> Graph:
        return self._graph(has_given_boxes=False)

    @cached_property
    def _with_given_boxes(self) -> Graph:
        return self._graph(has_given_boxes=True)

    def _graph(self, has_given_boxes: bool) -> Graph:
        for recipe in self._lasting:
            _require_trust(recipe)
        references = {name: name for name in self._chosen.values()}
        references |= {name: reference_of(recipe) for name, recipe in self._recipes.items()}
        settings = dict(self._settings)
        for name, reference in references.items():
            earlier = values_of(self._recipes[name]) if name in self._recipes else {}
            chosen_by_clip = WithGivenBoxes.values_in(STAGES.find(reference).Settings)
            values = earlier | self._settings.get(name, {})
            settings[name] = {key: value for key, value in values.items() if key not in chosen_by_clip}
        substitutes = {name: self._chosen[detects] for detects, name in self._defaults.items()}
        marked = [WithGivenBoxes] if has_given_boxes else []
        return Graph(list(references.values()), settings, marked, substitutes=substitutes)


def _require_trust(recipe: Recipe) -> None:
    """Anyone who can write to a cache can put a recipe there, so its file runs only if this user has run it before."""
    reference = reference_of(recipe)
    if is_file_reference(reference) and not (Path(reference).is_file() and is_trusted([Path(reference)])):
        raise InputError(
            f"This cache's detection uses {reference}, which is missing, has changed, or is new to you. To run "
            f"'{name_of(reference)}', name its file with --stage. To stop using it, name a built-in detector instead."
        )
