"""Which recipes a request means in a given cache, with the weights that can be had."""

from collections.abc import Sequence
from itertools import product

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction.defaults import stored_recipes
from egocache.pipeline.extraction.detectors import Detectors
from egocache.pipeline.extraction.graph import STAGES, Graph, reference_of, relocated, values_of
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.support.errors import InputError
from egocache.support.markers import InFloat32
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import as_options, suggest
from egocache.support.terminal import log


class Resolution:
    """Making one refuses a bad request, and says where the cache or missing weights change what was asked."""

    def __init__(self, store: Store, request: Request, has_media: bool) -> None:
        self._request = request
        self._current = {} if store.is_unused() else store.state().current
        self._stored = stored_recipes(store)
        pinned = [stage for stage in request.stages if self._is_pinned(stage.reference)]
        fresh = [stage for stage in request.stages if stage not in pinned]
        fixed = [*request.recipes, *(Cache(store.root).recipe(stage.reference) for stage in pinned)]
        self._refuse_changes(fixed)
        self._graph = self._graph_of(fresh)
        optional = [] if has_media else [stage for stage in fresh if stage.is_optional]
        if left_out := [stage.reference for stage in optional if self._graph.needs_media(name_of(stage.reference))]:
            log.info("No clip has media, so these optional inputs are left out: %s", ", ".join(left_out))
            fresh = [stage for stage in fresh if not (stage.is_optional and stage.reference in left_out)]

        self.recipes = [relocated(recipe, request.settings) for recipe in fixed]
        self.for_every_split = list(self.recipes)  # those that are not just for training
        self.lacking: dict[str, str] = {}  # by stage, why its weights cannot be had
        self.detectors = self._detectors(fixed, fresh)
        if self._graph.kept:
            kept = ", ".join(as_options(self._graph.kept)[1::2])
            log.info("The cache holds features with %s, so that replaces the default. To change it, use --set.", kept)
        for stage in fresh:
            self._add(stage)
        if self.lacking and not self.recipes:
            raise WeightsUnavailable("\n".join(dict.fromkeys(self.lacking.values())))

    def _is_pinned(self, reference: str) -> bool:
        """Whether it means a stored recipe: `name@key`, or a stage that only the cache knows."""
        if is_file_reference(reference):
            return False
        defined = {name_of(stage.reference) for stage in self._request.stages if is_file_reference(stage.reference)}
        return "@" in reference or (reference in self._current and reference not in {*defined, *STAGES.names()})

    def _refuse_changes(self, fixed: Sequence[Recipe]) -> None:
        """Refuse an option such as `--exact` if a recipe that cannot change does not meet it. float32 always does."""
        computed = [recipe for recipe in in_order(fixed) if IMPORTED not in recipe.files]
        for marker, recipe in product(self._request.marked, computed):
            kind = STAGES.find(reference_of(recipe)).Settings
            unmet = {key for key, value in marker.values_in(kind).items() if values_of(recipe)[key] != value}
            if any((key, values_of(recipe)[key]) not in InFloat32.values_in(kind).items() for key in unmet):
                raise InputError(f"{marker.option} would change {recipe.name}. Leave it out, or name the stage alone.")

    def _graph_of(self, stages: Sequence[RequestedStage]) -> Graph:
        by_context = sorted(stages, key=lambda stage: stage.context_s)  # so the longest counts
        context_s = {name_of(name): s.context_s for s in by_context for name in (s.reference, s.fallback) if name}
        references = [name for stage in stages for name in (stage.reference, stage.fallback) if name]
        return Graph(references, self._request.settings, self._request.marked, self._stored, context_s)

    def _detectors(self, fixed: Sequence[Recipe], fresh: Sequence[RequestedStage]) -> Detectors:
        """They get the settings that no other stage takes, and any that they do not take either are refused."""
        stages, settings = self._graph.stages, dict[str, dict[str, object]]()
        for_features = self._graph.names_in_use - {name for name in stages if stages[name].role == "detection"}
        for name, values in self._request.settings.items():
            moved = {key for recipe in in_order(fixed) if recipe.stage == name for key in recipe.locations}
            if name not in for_features and values.keys() - moved:
                settings[name] = values
        names = [name_of(stage.reference) for stage in fresh]
        named = [recipe for recipe in self.recipes if recipe.traits.detects]
        named += [self._graph.recipe(name) for name in names if stages[name].detects]
        # The first for each stage is its current recipe, unless a user's stage of the same name has taken its place.
        in_use = {r.stage: r for r in reversed(self._stored) if r.is_detection and r.stage in self._current}
        detectors = Detectors(list(in_use.values()), named, settings)
        if settings and (unknown := sorted(settings.keys() - detectors.names - stages.keys())):
            if any(recipe.stage == unknown[0] for recipe in in_order(fixed)):
                raise InputError(f"--set cannot change '{unknown[0]}', because a run or NAME@KEY fixes its recipe.")
            choices = suggest(unknown[0], {*stages, *detectors.names})
            raise InputError(f"--set names '{unknown[0]}', which is not a stage of this run. {choices}")
        return detectors

    def _add(self, stage: RequestedStage) -> None:
        try:
            recipe = self._recipe_or_fallback(stage)
        except WeightsUnavailable as error:
            self.lacking[name_of(stage.reference)] = str(error)
            return
        self.recipes.append(recipe)
        if not stage.is_training_only:
            self.for_every_split.append(recipe)

    def _recipe_or_fallback(self, stage: RequestedStage) -> Recipe:
        name = name_of(stage.reference)
        # Training takes this stage if the cache has it, so then the fallback would go unused.
        in_cache = next((recipe for recipe in self._stored if recipe.key == self._current.get(name)), None)
        try:
            recipe = self._graph.recipe(name)
        except WeightsUnavailable as error:
            if not stage.fallback:
                raise
            if in_cache:
                log.info("The default weights of %s cannot be had, so the cache's own %s is used.", name, in_cache.name)
                return in_cache
            log.warning("Using %s in place of the paper's %s. %s", stage.fallback, name, error)
            return self._graph.recipe(name_of(stage.fallback))
        if stage.fallback in self._current and not in_cache:
            log.info("%s can be had, so new runs will use it. Runs trained on %s keep that.", name, stage.fallback)
        return recipe
