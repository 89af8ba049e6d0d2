"""What an extraction would cost. Time is measured here, by extracting a sample into a scratch cache."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import msgspec
from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.adoption import adopt, fresh_catalog
from egocache.pipeline.extraction.detectors import Finders
from egocache.pipeline.extraction.job import Job
from egocache.pipeline.extraction.plan import Plan
from egocache.pipeline.extraction.planner import Planner
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.extraction.scratch import scratch_copy
from egocache.pipeline.stage import AudioStage, FaceStage, Stage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.terminal import duration, log, some, table

_SAMPLE_CLIPS = 3
_SAMPLE_SPEECH_S = 8
_SAMPLE_S = 10  # of a clip that awaits detection

_Timings = dict[str, list[tuple[float, float]]]  # by recipe key: the seconds that each sample took, and its work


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


def estimate(store: Store, scratch: Store, request: Request, device: str) -> Estimate:
    """`scratch` holds the catalog and boxes to plan from, and no features. `store` is only read."""
    with scratch.workspace() as workspace:
        planner = Planner(store, fresh_catalog(scratch, workspace), request)
        detection = planner.plan_detection()
        undetected = {job.clip.id for job in detection.jobs} | {failure.clip for failure in detection.failures}
        plan = planner.plan_features(undetected, scratch, workspace)
        stages, trial = _try_detection(detection, planner.finders, scratch, workspace, device)
    for stage, cause in {each.stage: each.cause for each in [*detection.failures, *plan.failures]}.items():
        log.warning("%s would fail: %s", stage, cause)

    # A clip that awaits detection has no utterances yet, so a sample stands in for it, scaled by their lengths.
    lengths_s = {job.clip.id: job.length_s for job in detection.jobs}
    reused, stand_ins, scales = detection.reused + plan.reused, [], {}
    for clip_id, other in zip(lengths_s, cycle(trial.clips.values())):
        sample, clip = trial.clips.get(clip_id, other), planner.catalog.clips[clip_id]
        changing, wanted = planner.finders[clip_id].keys(), planner.features_of(clip_id)
        missing = [r for r in wanted if changing & r.inputs(clip.facets) or not standing(store, r, clip).group]
        reused += len(wanted) - len(missing)
        if missing:
            stand_ins.append(Job(msgspec.structs.replace(sample, id=clip_id), trial.utterances[sample.id], missing))
            scales[clip_id] = lengths_s[clip_id] / (min(lengths_s[sample.id], _SAMPLE_S) or _SAMPLE_S)
    loading_s, features = _try_features(Plan([*plan.jobs, *stand_ins], reused), scales, scratch, device)
    stages += features
    seconds = loading_s + sum(stage.seconds for stage in stages)
    return Estimate(sum(len(s.clips) for s in stages), reused, seconds, sum(s.size_bytes for s in stages), stages)


def _try_detection(
    plan: Plan, finders: Mapping[str, Finders], scratch: Store, workspace: Path, device: str
) -> tuple[list[StageEstimate], Catalog]:
    """Detects in the first seconds of a few clips, which then stand in for all that await detection."""
    if not plan.jobs:
        return [], Catalog()
    from egocache.pipeline.extraction.runner import run_job
    from egocache.pipeline.extraction.worker import Worker

    log.info("Faces and speech are yet to be detected, so this is judged by the first %d s of a few clips.", _SAMPLE_S)
    worker, trial = Worker(device), Catalog()
    timings: _Timings = defaultdict(list)
    for job in _spread(plan.jobs):
        if len(trial.clips) == _SAMPLE_CLIPS:
            break
        assert job.clip.media
        clip = msgspec.structs.replace(job.clip, media=msgspec.structs.replace(job.clip.media, duration_s=_SAMPLE_S))
        utterances = [u for u in job.utterances if u.span.start_ms < 1000 * _SAMPLE_S]
        recipes = {recipe.stage: recipe for recipe in in_order(finders[clip.id].values())}
        outcomes = run_job(scratch, worker, Job(clip, utterances, list(recipes.values())), lambda _: None)
        if failure := next((outcome for outcome in outcomes if outcome.result == "failed"), None):
            log.warning("%s would fail on clip %s: %s", failure.stage, clip.id, failure.cause)
            continue
        for outcome in outcomes:
            timings[recipes[outcome.stage].key].append((outcome.seconds, min(job.length_s, _SAMPLE_S)))
        trial.put(clip, utterances)
        adopt(trial, clip, finders[clip.id], scratch, scratch, workspace)

    return _scaled(plan, timings, lambda job, _: job.length_s, {}), trial


def _try_features(
    plan: Plan, scales: Mapping[str, float], scratch: Store, device: str
) -> tuple[float, list[StageEstimate]]:
    """The seconds that loading takes, and each stage's estimate. A stand-in's work counts `scales` times."""
    if not plan.jobs:
        return 0, []
    started_s = time.perf_counter()
    from egocache.pipeline.extraction.runner import run_job
    from egocache.pipeline.extraction.worker import Worker

    worker = Worker(device)
    worker.load(plan.recipes)
    loading_s = time.perf_counter() - started_s

    recipes = in_order(plan.recipes)
    stages = {loaded.recipe.key: loaded.stage for loaded in worker.load(recipes)}
    work = {
        (job.clip.id, recipe.key): _work(stages[recipe.key], recipe, job, scratch)
        for job in plan.jobs
        for recipe in job.recipes
    }
    for recipe in recipes:
        scratch.add_recipe(recipe)

    timings: _Timings = defaultdict(list)
    for job in _spread(plan.jobs):
        busy = [recipe for recipe in job.recipes if work[job.clip.id, recipe.key]]
        if all(len(timings[recipe.key]) >= _SAMPLE_CLIPS for recipe in busy):
            continue
        if cold := [recipe for recipe in busy if not timings[recipe.key]]:
            # A first call may load a model or set up kernels. That happens once, so it must not be scaled.
            with scratch_copy(scratch) as discarded:
                first_calls = run_job(discarded, worker, _sample(job, cold, stages, scratch, 0), lambda _: None)
            loading_s += sum(outcome.seconds for outcome in first_calls if outcome.result == "computed")
        sample = _sample(job, busy, stages, scratch, _SAMPLE_SPEECH_S)
        outcomes = {outcome.stage: outcome for outcome in run_job(scratch, worker, sample, lambda _: None)}
        for recipe in busy:
            if outcomes[recipe.stage].result == "failed":
                log.warning("%s would fail on clip %s: %s", recipe.stage, job.clip.id, outcomes[recipe.stage].cause)
            elif outcomes[recipe.stage].result == "computed":
                sampled_work = _work(stages[recipe.key], recipe, sample, scratch)
                timings[recipe.key].append((outcomes[recipe.stage].seconds, sampled_work))

    return loading_s, _scaled(plan, timings, lambda job, recipe: work[job.clip.id, recipe.key], scales)


def _scaled(
    plan: Plan, timings: _Timings, work_of: Callable[[Job, Recipe], float], scales: Mapping[str, float]
) -> list[StageEstimate]:
    """From the samples to the whole plan. A clip's stand-in counts `scales` times."""
    estimates = []
    for recipe in plan.recipes:
        jobs = [(job, scales.get(job.clip.id, 1)) for job in plan.jobs if recipe in job.recipes]
        pace_s = sum(seconds for seconds, _ in timings[recipe.key]) / (sum(w for _, w in timings[recipe.key]) or 1)
        seconds = pace_s * sum(work_of(job, recipe) * scale for job, scale in jobs)
        size_bytes = sum(int(job.size_bytes(recipe) * max(scale, 1)) for job, scale in jobs)
        estimates.append(StageEstimate(recipe.name, [job.clip.id for job, _ in jobs], seconds, size_bytes))
    return estimates


def _work(stage: Stage, recipe: Recipe, job: Job, store: Store) -> int:
    """How much a stage has to do for a clip, in units of like cost."""
    from egocache.pipeline.extraction.audio_pass import windows_of
    from egocache.pipeline.extraction.face_pass import Wanted

    clip = ClipData(store, recipe, job.clip, job.utterances)
    if isinstance(stage, FaceStage):
        return int(Wanted.by(stage, clip).has_box.sum()) if clip.media else 0
    if isinstance(stage, AudioStage):
        return len(windows_of(stage.listens_to(clip))) if job.clip.media else 0
    return 1


def _spread(jobs: list[Job]) -> list[Job]:
    """In an order whose first few are far apart, as neighbours tend to share a camera."""
    stride = max(len(jobs) // _SAMPLE_CLIPS, 1)
    return [job for offset in range(stride) for job in jobs[offset::stride]]


def _sample(job: Job, recipes: list[Recipe], stages: dict[str, Stage], store: Store, speech_s: float) -> Job:
    """The job's first utterances: this much speech, and more until each of these recipes has some work."""
    sample = replace(job, recipes=in_order(recipes))
    count = 0
    while count < len(job.utterances):
        count += 1 + count // 4
        sample = replace(sample, utterances=job.utterances[:count])
        if sample.speech_s >= speech_s and all(_work(stages[r.key], r, sample, store) for r in recipes):
            break
    return sample
