"""From a request to the jobs that fulfil it. Planning loads no model and decodes nothing.

Clips that lack boxes or utterances come in two plans: first their detection, and then their features.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.splits import clips_in
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction.detectors import adopt
from egocache.pipeline.extraction.graph import build
from egocache.pipeline.extraction.job import Job, Outcome, Plan
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.extraction.resolution import Resolution
from egocache.pipeline.media.container import stated_duration_s
from egocache.support.errors import DamagedError, InputError, MediaError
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
