"""From a request to the jobs that fulfil it. Planning loads no model and decodes nothing.

Clips that lack boxes or utterances come in two plans: first their detection, and then their features.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.catalog import Catalog, clips_in
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import IMPORTED, Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction.detectors import Detectors, adopt
from egocache.pipeline.extraction.graph import STAGES, Graph, build, reference_of, relocated, values_of
from egocache.pipeline.extraction.job import Job, Outcome, Plan
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.pipeline.media.container import stated_duration_s
from egocache.support.errors import DamagedError, InputError, MediaError
from egocache.support.markers import FullPrecision
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import as_options
from egocache.support.terminal import log

# What each kind of detector supplies, and what must be detected for a stage that reads each facet.
_SUPPLIES: dict[str, Facet] = {"utterances": "spans", "faces": "faces", "named faces": "faces"}
_NEEDS: dict[str, Facet] = {"spans": "spans", "text": "spans", "faces": "faces", "bodies": "faces"}


class Planner:
    """Plans against the entries in `store`, which it only reads."""

    def __init__(self, store: Store, catalog: Catalog, request: Request) -> None:
        if not catalog.clips:
            raise InputError("The cache has no clips. Name a dataset: egocache extract DATA ...")
        self._store, self.catalog = store, catalog
        self._clip_ids = request.clip_ids or clips_in(catalog, request.splits)
        resolution = Resolution(store, request, has_media=any(clip.media for clip in catalog.clips.values()))
        self._lacking = resolution.lacking
        self.features = self._outside_train = in_order(r for r in resolution.recipes if not r.traits.detects)
        if any(catalog.clips[clip].split == "train" for clip in self._clip_ids):
            self.features = in_order([*self.features, *resolution.training_noise])

        wanted = {_SUPPLIES[recipe.traits.detects] for recipe in resolution.recipes if recipe.traits.detects}
        wanted |= {_NEEDS[facet] for recipe in self.features for facet in recipe.reads if facet in _NEEDS}
        if request.needs_utterances:
            wanted.add("spans")
        finders = {clip: resolution.detectors.finders(catalog.clips[clip], wanted) for clip in self._clip_ids}
        self.finders = {clip: own for clip, own in finders.items() if own}
        self.detecting = in_order(recipe for own in self.finders.values() for recipe in own.values())
        if resolution.recipes and not (self.finders or self.features):
            log.warning("There is nothing to detect: the clips' own annotations, which are given, always win.")

    def features_of(self, clip_id: str) -> list[Recipe]:
        """The recipes that are wanted of this clip, upstream first."""
        return self.features if self.catalog.clips[clip_id].split == "train" else self._outside_train

    def plan_detection(self) -> Plan:
        plan = self._plan({clip: in_order(own.values()) for clip, own in self.finders.items()})
        return replace(plan, jobs=[replace(job, whole_s=_length_s(job.clip)) for job in plan.jobs])

    def plan_features(self, undetected: Collection[str], target: Store, workspace: Path) -> Plan:
        """For all clips but those whose detection is not done. What was detected goes into `target`'s catalog first."""
        failures = self._adopt_detections([clip for clip in self.finders if clip not in undetected], target, workspace)
        self._check_inputs()
        skipped = {*undetected, *(failure.clip for failure in failures)}
        plan = self._plan({clip: self.features_of(clip) for clip in self._clip_ids if clip not in skipped})
        for stage, cause in self._lacking.items():
            failures += [Outcome(stage, clip, "failed", cause) for clip in self._clip_ids]
        return replace(plan, failures=[*failures, *plan.failures])

    def _plan(self, wanted: dict[str, list[Recipe]]) -> Plan:
        """`wanted` is by clip. An entry that needs weights which cannot be had becomes a failure, not a job."""
        jobs, reused, failures = [], 0, []
        lacking: dict[str, str | None] = {}  # by key
        for clip_id, recipes in wanted.items():
            job = Job(self.catalog.clips[clip_id], self.catalog.utterances[clip_id], [])
            missing = [recipe for recipe in recipes if not standing(self._store, recipe, job.clip).group]
            reused += len(recipes) - len(missing)
            lacking |= {recipe.key: _lacking_weights(recipe) for recipe in missing if recipe.key not in lacking}
            for recipe in missing:
                if causes := [cause for each in recipe.lineage if each in missing and (cause := lacking[each.key])]:
                    failures.append(Outcome(recipe.stage, clip_id, "failed", causes[0]))
                else:
                    job.recipes.append(recipe)
            if job.recipes:
                jobs.append(job)
        return Plan(jobs, reused, failures)

    def _adopt_detections(self, clip_ids: list[str], target: Store, workspace: Path) -> list[Outcome]:
        """Put new detections in this catalog and in the target's own. Returns the failures."""
        pending = [
            clip
            for clip in (self.catalog.clips[clip_id] for clip_id in clip_ids)
            if any(clip.detected.get(facet) != r.entry_key(clip.facets) for facet, r in self.finders[clip.id].items())
        ]
        if not pending:
            return []
        failures = []
        with target.changing_state() as state:
            latest = Catalog.read(target, state.catalog)
            for clip in pending:
                finders = self.finders[clip.id]
                try:
                    adopt(self.catalog, clip, finders, self._store, target, workspace)
                except DamagedError as error:
                    failures.append(Outcome(next(iter(finders.values())).stage, clip.id, "failed", str(error)))
                if latest.clips.get(clip.id) == clip:  # an ingest that ran meanwhile has the last word, on labels too
                    utterances = (self.catalog if "spans" in finders else latest).utterances[clip.id]
                    latest.put(self.catalog.clips[clip.id], utterances)
            state.catalog = latest.write(target, workspace)
        return failures

    def _check_inputs(self) -> None:
        """A stage whose every step would be masked is a mistake, not a result."""
        clips = self.catalog.clips.values()
        has_media = any(clip.media for clip in clips)
        for recipe in self.features:
            if not has_media and "media" in recipe.reads and build(recipe).needs_media:
                raise InputError(f"Stage '{recipe.stage}' needs media, and no clip has any. Add it, and ingest again.")
        has_faces = any(clip.annotations["faces"] or "faces" in clip.detectable for clip in clips)
        if any("faces" in recipe.reads for recipe in self.features) and not has_faces:
            log.warning("No clip has face boxes, so every frame of the face stages is masked.")


class Resolution:
    """Which recipes a request means. Making one says where the cache or missing weights change what was asked."""

    def __init__(self, store: Store, request: Request, has_media: bool) -> None:
        self._request, self._current = request, {} if store.is_unused() else store.state().current
        latest_first = sorted(store.recipes(), key=lambda recipe: -store.recipe_path(recipe).stat().st_mtime)
        self._stored = sorted(latest_first, key=lambda recipe: self._current.get(recipe.stage) != recipe.key)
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
                raise InputError(f"--exact or --float32 would change {recipe.name}, which a run or NAME@KEY fixes.")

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


def _lacking_weights(recipe: Recipe) -> str | None:
    try:
        build(recipe)
    except WeightsUnavailable as error:
        return str(error)
    return None


def _length_s(clip: Clip) -> float:
    with suppress(MediaError):  # the job will report it
        return stated_duration_s(clip.media) if clip.media else 0
    return 0
