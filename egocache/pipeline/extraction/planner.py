"""From a request to the jobs that fulfil it. Planning loads no model and decodes nothing.

Clips that lack boxes or utterances come in two plans: first their detection, and then their features.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction.adoption import adopt_all
from egocache.pipeline.extraction.detectors import facets_to_detect
from egocache.pipeline.extraction.graph import build
from egocache.pipeline.extraction.job import Job, Outcome
from egocache.pipeline.extraction.plan import Plan
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.extraction.resolution import Resolution
from egocache.pipeline.media.container import stated_duration_s
from egocache.support.errors import InputError, MediaError
from egocache.support.settings import suggest
from egocache.support.terminal import log


class Planner:
    """Plans against the entries in `store`, which it only reads."""

    def __init__(self, store: Store, catalog: Catalog, request: Request) -> None:
        self._store, self.catalog = store, catalog
        self._clip_ids = _select(catalog, request)
        resolution = Resolution(store, request, has_media=any(clip.media for clip in catalog.clips.values()))
        self._lacking = resolution.lacking
        self._scored = in_order(recipe for recipe in resolution.for_every_split if not recipe.traits.detects)
        self.features = self._scored
        if any(catalog.clips[clip].split == "train" for clip in self._clip_ids):
            self.features = in_order(recipe for recipe in resolution.recipes if not recipe.traits.detects)

        wanted = facets_to_detect(resolution.recipes)
        if request.needs_utterances:
            wanted.add("spans")
        finders = {clip: resolution.detectors.finders(catalog.clips[clip], wanted) for clip in self._clip_ids}
        self.finders = {clip: own for clip, own in finders.items() if own}
        self.detecting = in_order(recipe for own in self.finders.values() for recipe in own.values())
        if resolution.recipes and not (self.finders or self.features):
            log.warning("There is nothing to detect: the clips' own annotations, which are given, always win.")

    def features_of(self, clip_id: str) -> list[Recipe]:
        """The recipes that are wanted of this clip, upstream first."""
        return self.features if self.catalog.clips[clip_id].split == "train" else self._scored

    def plan_detection(self) -> Plan:
        plan = self._plan({clip: in_order(own.values()) for clip, own in self.finders.items()})
        return replace(plan, jobs=[replace(job, whole_s=_length_s(job.clip)) for job in plan.jobs])

    def plan_features(self, undetected: Collection[str], target: Store, workspace: Path) -> Plan:
        """For all clips but those whose detection is not done. What was detected goes into `target`'s catalog first."""
        detected = {clip: own for clip, own in self.finders.items() if clip not in undetected}
        failures = adopt_all(self.catalog, detected, self._store, target, workspace)
        _check_inputs(self.catalog, self.features)
        skipped = {*undetected, *(failure.clip for failure in failures)}
        plan = self._plan({clip: self.features_of(clip) for clip in self._clip_ids if clip not in skipped})
        failures += [
            Outcome(stage, clip, "failed", cause) for stage, cause in self._lacking.items() for clip in self._clip_ids
        ]
        return replace(plan, failures=[*failures, *plan.failures])

    def _plan(self, wanted: dict[str, list[Recipe]]) -> Plan:
        """`wanted` is by clip. An entry whose stage lacks its weights becomes a failure, not a job."""
        clips = self.catalog.clips
        missing = {
            clip: [recipe for recipe in recipes if not standing(self._store, recipe, clips[clip]).group]
            for clip, recipes in wanted.items()
        }
        unique = {recipe.key: recipe for recipes in missing.values() for recipe in recipes}
        causes = {key: cause for key, recipe in unique.items() if (cause := _lacking_weights(recipe))}
        jobs, failures = [], []
        for clip, recipes in missing.items():
            possible = []
            for recipe in recipes:
                if blocked := [causes[each.key] for each in recipe.lineage if each.key in causes and each in recipes]:
                    failures.append(Outcome(recipe.stage, clip, "failed", blocked[0]))
                else:
                    possible.append(recipe)
            if possible:
                jobs.append(Job(clips[clip], self.catalog.utterances[clip], possible))
        return Plan(jobs, sum(map(len, wanted.values())) - sum(map(len, missing.values())), failures)


def _select(catalog: Catalog, request: Request) -> list[str]:
    """The ids of the clips to work on."""
    if not catalog.clips:
        raise InputError("The cache has no clips. Name a dataset: egocache extract DATA ...")
    known = {clip.split for clip in catalog.clips.values()}
    if unknown := sorted(set(request.splits) - known):
        raise InputError(f"No clip is in split '{unknown[0]}'. {suggest(unknown[0], known)}")
    splits, clip_ids = request.splits or known, request.clip_ids or catalog.clips
    return [clip.id for clip in catalog.clips.values() if clip.split in splits and clip.id in clip_ids]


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


def _check_inputs(catalog: Catalog, recipes: Sequence[Recipe]) -> None:
    """A stage whose every step would be masked is a mistake, not a result."""
    clips = catalog.clips.values()
    if not any(clip.media for clip in clips):
        for recipe in recipes:
            if "media" in recipe.reads and build(recipe).needs_media:
                raise InputError(f"Stage '{recipe.stage}' needs media, and no clip has any. Add it, and ingest again.")
    has_faces = any(clip.annotations["faces"] or "faces" in clip.detectable for clip in clips)
    if any("faces" in recipe.reads for recipe in recipes) and not has_faces:
        log.warning("No clip has face boxes, so every frame of the face stages is masked.")
