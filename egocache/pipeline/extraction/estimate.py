"""What an extraction would cost. Time is measured here, by extracting samples into a scratch cache."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random

import msgspec
from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store, subgroups
from egocache.pipeline.extraction import audio_pass, face_pass, runner
from egocache.pipeline.extraction.detectors import adopt, fresh_catalog
from egocache.pipeline.extraction.job import Job, Plan
from egocache.pipeline.extraction.planner import Planner
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.extraction.worker import Worker
from egocache.pipeline.stage import AudioStage, FaceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.terminal import duration, log, some, table

_SAMPLE_CLIPS = 3
_SAMPLE_SPEECH_S = 8
_SAMPLE_S = 10  # of a clip that awaits detection


@dataclass(frozen=True)
class StageEstimate:
    recipe: str
    clips: list[str]
    seconds: float
    size_bytes: int


@dataclass(frozen=True)
class Estimate:
    """For one process on this machine. `seconds` includes loading the models."""

    to_compute: int
    reused: int
    seconds: float
    size_bytes: int
    stages: list[StageEstimate]

    def describe(self) -> str:
        total = (
            f"Would compute {self.to_compute:,} entries and reuse {self.reused:,}: about "
            f"{duration(self.seconds)} in one process on this machine, and {decimal(self.size_bytes)}."
        )
        rows = [
            (s.recipe, len(s.clips), duration(s.seconds), decimal(s.size_bytes), some(s.clips, 2)) for s in self.stages
        ]
        return f"{table(('Recipe', 'Clips', 'Time', 'Disk', 'Which'), rows)}\n{total}" if rows else total


@contextmanager
def scratch_copy(store: Store) -> Iterator[Store]:
    """A throwaway cache with this one's catalog and boxes, and no features."""
    with tempfile.TemporaryDirectory(prefix="egocache-") as folder:
        scratch = Store(folder)
        scratch.create()
        if not store.is_unused() and (key := store.state().catalog):
            shutil.copytree(store.catalogs / key, scratch.catalogs / key)
            scratch.ensure_group(scratch.boxes)
            for path in subgroups(store.boxes):
                (scratch.boxes / path.name).symlink_to(path)
            with scratch.changing_state() as state:
                state.catalog = key
        yield scratch


def estimate(store: Store, scratch: Store, request: Request, device: str) -> Estimate:
    """`scratch` holds the catalog to plan from. `store` is only read."""
    with scratch.workspace() as workspace:
        planner = Planner(store, fresh_catalog(scratch, workspace), request)
        detection = planner.plan_detection()
        lengths_s = {job.clip.id: job.length_s for job in detection.jobs}
        plan = planner.plan_features({*lengths_s, *(each.clip for each in detection.failures)}, scratch, workspace)
        for stage, cause in {each.stage: each.cause for each in [*detection.failures, *plan.failures]}.items():
            log.warning("%s would fail: %s", stage, cause)
        if detection.jobs:
            log.info("Faces and speech are yet to be detected, so the first %d s of a few clips stand in.", _SAMPLE_S)
        trial, openings = _Trial(scratch, device), Catalog()
        for job in Random(0).sample(detection.jobs, len(detection.jobs)):
            finders = planner.finders[job.clip.id]
            if len(openings.clips) < _SAMPLE_CLIPS and trial.measure(opening := _opening(job, [*finders.values()])):
                openings.put(opening.clip, opening.utterances)
                adopt(openings, opening.clip, finders, scratch, scratch, workspace)

    # A clip that awaits detection has no utterances yet, so an opening stands in for it, scaled by their lengths.
    reused, scales = detection.reused + plan.reused, {}
    for clip_id, other in zip(lengths_s, cycle(openings.clips.values())):
        sample, clip = openings.clips.get(clip_id, other), planner.catalog.clips[clip_id]
        changing, wanted = planner.finders[clip_id].keys(), planner.features_of(clip_id)
        missing = [r for r in wanted if changing & r.inputs(clip.facets) or not standing(store, r, clip).group]
        reused += len(wanted) - len(missing)
        plan.jobs.append(Job(msgspec.structs.replace(sample, id=clip_id), openings.utterances[sample.id], missing))
        scales[clip_id] = lengths_s[clip_id] / (min(lengths_s[sample.id], _SAMPLE_S) or _SAMPLE_S)
    trial.measure_features(plan)
    stages = trial.scaled(detection, {}) + trial.scaled(plan, scales)
    seconds = trial.loading_s + sum(stage.seconds for stage in stages)
    return Estimate(sum(len(s.clips) for s in stages), reused, seconds, sum(s.size_bytes for s in stages), stages)


class _Trial:
    """Times samples in a scratch cache, and scales those times to a whole plan."""

    def __init__(self, scratch: Store, device: str) -> None:
        self._scratch, self._worker, self.loading_s = scratch, Worker(device), 0.0
        self._timings: dict[str, list[tuple[float, float]]] = defaultdict(list)  # by key: samples' seconds and work

    def measure(self, sample: Job) -> bool:
        """Time each recipe. Returns whether they all worked."""
        outcomes = {each.stage: each for each in runner.run_job(self._scratch, self._worker, sample)}
        for recipe in sample.recipes:
            if (outcome := outcomes[recipe.stage]).result == "failed":
                log.warning("%s would fail on clip %s: %s", recipe.stage, outcome.clip, outcome.cause)
            elif outcome.result == "computed":
                self._timings[recipe.key].append((outcome.seconds, self._work(sample, recipe)))
        return all(outcome.result != "failed" for outcome in outcomes.values())

    def measure_features(self, plan: Plan) -> None:
        started_s = time.perf_counter()
        self._worker.load(plan.recipes)
        self.loading_s += time.perf_counter() - started_s
        for job in Random(0).sample(plan.jobs, len(plan.jobs)):  # neighbours tend to share a camera
            wanted = [r for r in job.recipes if len(self._timings[r.key]) < _SAMPLE_CLIPS and self._work(job, r)]
            if cold := [recipe for recipe in wanted if not self._timings[recipe.key]]:
                # A first call may load a model or set up kernels. That happens once, so it must not be scaled.
                with scratch_copy(self._scratch) as discarded:
                    first_calls = runner.run_job(discarded, self._worker, self._sample(job, cold, 0))
                self.loading_s += sum(outcome.seconds for outcome in first_calls)
            if wanted:
                self.measure(self._sample(job, wanted, _SAMPLE_SPEECH_S))

    def scaled(self, plan: Plan, scales: Mapping[str, float]) -> list[StageEstimate]:
        """A clip's stand-in counts `scales` times."""
        estimates = []
        for recipe in plan.recipes:
            jobs = [(job, scales.get(job.clip.id, 1)) for job in plan.jobs if recipe in job.recipes]
            timings = self._timings[recipe.key]
            pace_s = sum(seconds for seconds, _ in timings) / (sum(work for _, work in timings) or 1)
            seconds = pace_s * sum(self._work(job, recipe) * scale for job, scale in jobs)
            size_bytes = sum(int(job.size_bytes(recipe) * max(scale, 1)) for job, scale in jobs)
            estimates.append(StageEstimate(recipe.name, [job.clip.id for job, _ in jobs], seconds, size_bytes))
        return estimates

    def _work(self, job: Job, recipe: Recipe) -> float:
        """How much a stage has to do for a clip, in units of like cost: seconds, faces or windows of sound."""
        if job.whole_s is not None:
            return job.whole_s
        stage, clip = self._worker.load([recipe])[0].stage, ClipData(self._scratch, recipe, job.clip, job.utterances)
        if isinstance(stage, FaceStage):
            return int(face_pass.Wanted.by(stage, clip).has_box.sum()) if job.clip.media else 0
        if isinstance(stage, AudioStage):
            return len(audio_pass.windows_of(stage.listens_to(clip))) if job.clip.media else 0
        return 1

    def _sample(self, job: Job, recipes: list[Recipe], speech_s: float) -> Job:
        """The job's first utterances: this much speech, and more until each of these recipes has some work."""
        sample, count = replace(job, recipes=in_order(recipes)), 0
        while count < len(job.utterances):
            count += 1 + count // 4
            sample = replace(sample, utterances=job.utterances[:count])
            if sample.speech_s >= speech_s and all(self._work(sample, recipe) for recipe in recipes):
                break
        return sample


def _opening(job: Job, detectors: list[Recipe]) -> Job:
    """Detection in the clip's first seconds."""
    assert job.clip.media
    clip = msgspec.structs.replace(job.clip, media=msgspec.structs.replace(job.clip.media, duration_s=_SAMPLE_S))
    utterances = [each for each in job.utterances if each.span.start_ms < 1000 * _SAMPLE_S]
    return Job(clip, utterances, in_order(detectors), whole_s=min(job.length_s, _SAMPLE_S))
