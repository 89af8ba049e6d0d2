"""What an extraction would cost. Time is measured here, by extracting a sample into a scratch cache."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.clip_data import ClipData
from egocache.pipeline.plan import Job, Plan
from egocache.pipeline.stage import AudioStage, FaceStage, Stage
from egocache.support.terminal import log

_SAMPLE_CLIPS = 3
_SAMPLE_SPEECH_S = 8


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


def estimate(plan: Plan, scratch: Store, device: str) -> Estimate:
    """`scratch` holds the catalog's boxes, and no features."""
    if not plan.jobs:
        return Estimate(0, plan.reused, 0, 0, [])
    started_s = time.perf_counter()
    from egocache.pipeline.job import run_job
    from egocache.pipeline.worker import Worker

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

    sampled_s, sampled_work = Counter[str](), Counter[str]()
    tried_clips = Counter[str]()
    for job in _spread(plan.jobs):
        if not any(tried_clips[r.key] < _SAMPLE_CLIPS and work[job.clip.id, r.key] for r in job.recipes):
            continue
        sample = _sample(job, stages, scratch)
        outcomes = {outcome.stage: outcome for outcome in run_job(scratch, worker, sample, lambda _: None)}
        for recipe in job.recipes:
            if outcomes[recipe.stage].result == "failed":
                log.warning("%s would fail on clip %s: %s", recipe.stage, job.clip.id, outcomes[recipe.stage].cause)
            elif outcomes[recipe.stage].result == "computed" and work[job.clip.id, recipe.key]:
                tried_clips[recipe.key] += 1
                sampled_s[recipe.key] += outcomes[recipe.stage].seconds  # type: ignore[assignment]
                sampled_work[recipe.key] += _work(stages[recipe.key], recipe, sample, scratch)

    estimates = []
    for recipe in plan.recipes:
        jobs = [job for job in plan.jobs if recipe in job.recipes]
        total_work = sum(work[job.clip.id, recipe.key] for job in jobs)
        seconds = total_work * sampled_s[recipe.key] / max(sampled_work[recipe.key], 1)
        size_bytes = sum(job.size_bytes(recipe) for job in jobs)
        estimates.append(StageEstimate(recipe.name, [job.clip.id for job in jobs], seconds, size_bytes))
    seconds = loading_s + sum(stage.seconds for stage in estimates)
    return Estimate(len(work), plan.reused, seconds, plan.size_bytes, estimates)


def _work(stage: Stage, recipe: Recipe, job: Job, store: Store) -> int:
    """How much a stage has to do for a clip, in units of like cost."""
    from egocache.pipeline.audio_pass import spans_for, windows_of
    from egocache.pipeline.face_pass import Wanted

    clip = ClipData(store, recipe, job.clip, job.utterances)
    if isinstance(stage, FaceStage):
        return int(Wanted.by(stage, clip).has_box.sum()) if clip.media else 0
    if isinstance(stage, AudioStage):
        return len(windows_of(spans_for(stage, clip))) if clip.media else 0
    return 1


def _spread(jobs: list[Job]) -> list[Job]:
    """In an order whose first few are far apart, as neighbours tend to share a camera."""
    stride = max(len(jobs) // _SAMPLE_CLIPS, 1)
    return [job for offset in range(stride) for job in jobs[offset::stride]]


def _sample(job: Job, stages: dict[str, Stage], store: Store) -> Job:
    """The job's first utterances: a few seconds of speech, and more until every stage has some work."""
    sample = replace(job, recipes=in_order(job.recipes))
    count = 0
    while count < len(job.utterances):
        count += 1 + count // 4
        sample = replace(sample, utterances=job.utterances[:count])
        if sample.speech_s >= _SAMPLE_SPEECH_S and all(_work(stages[r.key], r, sample, store) for r in job.recipes):
            break
    return sample
