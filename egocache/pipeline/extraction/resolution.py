"""Which recipes a request means in a given cache, with the weights that can be had."""

from dataclasses import replace
from itertools import product

from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction.defaults import stored_recipes
from egocache.pipeline.extraction.detectors import Detectors
from egocache.pipeline.extraction.graph import STAGES, Graph, reference_of, relocated, values_of
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.support.errors import InputError
from egocache.support.markers import FullPrecision
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import as_options
from egocache.support.terminal import log


class Resolution:
    """Making one refuses a bad request, and says where the cache or missing weights change what was asked."""

    def __init__(self, store: Store, request: Request, has_media: bool) -> None:
        self._request, self._stored = request, stored_recipes(store)
        self._current = {} if store.is_unused() else store.state().current
        pinned = [stage for stage in request.stages if self._is_pinned(stage.reference)]
        fixed = [*request.recipes, *(Reader(store.root).recipe(stage.reference) for stage in pinned)]
        self._refuse_changes(fixed)
        stages = [stage for stage in request.stages if stage not in pinned]
        graph = self._graph = Graph(replace(request, stages=stages), self._stored)
        optional = [] if has_media else [stage for stage in stages if stage.is_optional]
        if left_out := [stage for stage in optional if graph.needs_media(name_of(stage.reference))]:
            log.info("No clip has media, so optional inputs are left out: %s", ", ".join(s.reference for s in left_out))
            stages = [stage for stage in stages if stage not in left_out]
        if graph.kept:
            kept = ", ".join(as_options(graph.kept)[1::2])
            log.info("The cache holds features with %s, so that replaces the default. To change it, use --set.", kept)

        self.recipes = [relocated(recipe, request.settings) for recipe in fixed]
        self.detectors = self._detectors([name_of(stage.reference) for stage in stages])
        self.training_noise: list[Recipe] = []  # wanted of the train split alone
        self.lacking: dict[str, str] = {}  # by stage, why its weights cannot be had
        for stage in stages:
            try:
                recipe = self._recipe_or_fallback(stage)
                is_noise = stage.is_training_only and recipe.traits.role == "training noise"
                (self.training_noise if is_noise else self.recipes).append(recipe)
            except WeightsUnavailable as error:
                self.lacking[name_of(stage.reference)] = str(error)
        if self.lacking and not self.recipes:
            raise WeightsUnavailable("\n".join(dict.fromkeys(self.lacking.values())))

    def _is_pinned(self, reference: str) -> bool:
        """Whether it means a stored recipe: `name@key`, or a stage that only the cache knows."""
        defined = {name_of(stage.reference) for stage in self._request.stages if is_file_reference(stage.reference)}
        is_only_stored = reference in self._current and reference not in {*defined, *STAGES.names()}
        return is_only_stored or ("@" in reference and not is_file_reference(reference))

    def _refuse_changes(self, fixed: list[Recipe]) -> None:
        """Refuse an option such as `--exact` if a recipe that cannot change does not meet it. float32 always does."""
        computed = [recipe for recipe in in_order(fixed) if IMPORTED not in recipe.files]
        for marker, recipe in product(self._request.marked, computed):
            kind, values = STAGES.find(reference_of(recipe)).Settings, values_of(recipe)
            in_float32 = FullPrecision.values_in(kind)
            if any(values[key] not in (v, in_float32.get(key, v)) for key, v in marker.values_in(kind).items()):
                raise InputError(f"{marker.option} would change {recipe.name}. Leave it out, or name the stage alone.")

    def _detectors(self, names: list[str]) -> Detectors:
        """The detectors get every setting that is not for a feature stage, and refuse those that are not theirs."""
        stages, fixed = self._graph.stages, in_order(self.recipes)
        taken = {each for name, s in stages.items() if s.role != "detection" for each in (name, s.follows) if each}
        settings = {}
        for name, values in self._request.settings.items():
            moved = {key for recipe in fixed if recipe.stage == name for key in recipe.locations}
            if name not in taken and values.keys() - moved:
                if any(recipe.stage == name and not recipe.is_detection for recipe in fixed):
                    raise InputError(f"--set cannot change '{name}', because a run or NAME@KEY fixes its recipe.")
                settings[name] = values
        named = [recipe for recipe in self.recipes if recipe.traits.detects]
        named += [self._graph.recipe(name) for name in names if stages[name].detects]
        # The first for each stage is its current recipe, unless a user's stage of the same name has taken its place.
        in_use = {r.stage: r for r in reversed(self._stored) if r.is_detection and r.stage in self._current}
        return Detectors(list(in_use.values()), named, settings, other_stages=stages.keys())

    def _recipe_or_fallback(self, stage: RequestedStage) -> Recipe:
        name = name_of(stage.reference)
        in_cache = next((recipe for recipe in self._stored if recipe.key == self._current.get(name)), None)
        try:
            recipe = self._graph.recipe(name)
        except WeightsUnavailable as error:
            if not stage.fallback:
                raise
            if in_cache:  # training would take this one, and the fallback would go unused
                log.info("The default weights of %s cannot be had, so the cache's own %s is used.", name, in_cache.name)
                return in_cache
            log.warning("Using %s in place of the paper's %s. %s", stage.fallback, name, error)
            return self._graph.recipe(name_of(stage.fallback))
        if stage.fallback in self._current and not in_cache:
            log.info("%s can be had, so new runs will use it. Runs trained on %s keep that.", name, stage.fallback)
        return recipe
