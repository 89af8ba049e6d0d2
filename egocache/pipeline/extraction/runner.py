"""Carries out a plan's jobs, in this process or on Dask. A job can be repeated after a crash, or run twice at once."""

import errno
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from filelock import Timeout

from egocache.cache_schema.coverage import standing
from egocache.cache_schema.entry import NotFiniteError
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction import audio_pass, face_pass
from egocache.pipeline.extraction.job import Job, Outcome, Plan, Task, open_upstream
from egocache.pipeline.extraction.worker import LoadedStage, Worker
from egocache.pipeline.stage import AudioStage, DerivedStage, FaceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import DetectionStage
from egocache.support.cluster import Cluster
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError, InputError, MediaError
from egocache.support.hardware import check_still_working, device_name
from egocache.support.registry import describe_error
from egocache.support.terminal import log

OnProgress = Callable[[float], None]  # takes each share of the work that is done
Finished = Iterator[tuple[Job, list[Outcome]]]
_lasting_worker = functools.cache(Worker)  # so that a Dask worker keeps its models from one job to the next


def in_process(store: Store, plan: Plan, device: str, advance: Callable[[Job, float], None]) -> Finished:
    """Run the jobs one after another. `advance(job, share)` is told of each share of a job that is done."""
    worker, stages = Worker(device), ", ".join(recipe.stage for recipe in plan.recipes)
    log.info("Loading %s on %s (%s)", stages, worker.device, device_name(worker.device))
    worker.load(plan.recipes)
    queue = deque((job, False) for job in plan.jobs)
    while queue:
        job, wait = queue.popleft()
        try:
            yield job, run_job(store, worker, job, functools.partial(advance, job), wait)
        except Timeout:  # another extraction has this clip: do the others first
            queue.append((job, True))


def on_cluster(store: Store, plan: Plan, device: str, cluster: Cluster) -> Finished:
    """Run the jobs on Dask workers, which write straight to the cache."""
    jobs = sorted(plan.jobs, key=lambda job: -job.length_s)  # long clips first, so that workers end together
    for job, outcomes in cluster.map(functools.partial(_work, store), jobs, device):
        outcomes = outcomes or [  # no worker survived it, though some entries may have been committed first
            Outcome(recipe.stage, job.clip.id, "computed")
            if standing(store, recipe, job.clip).group
            else job.fail(store, recipe, "every worker that tried it died or lost its GPU. Is memory short?")
            for recipe in job.recipes
        ]
        yield job, outcomes


def _work(store: Store, job: Job, device: str) -> list[Outcome]:
    if not store.root.is_dir():
        raise InputError(f"A worker cannot see {store.root}. Put the cache on a file system that all share.")
    return run_job(store, _lasting_worker(device), job)


def run_job(
    store: Store, worker: Worker, job: Job, on_progress: OnProgress = lambda _: None, wait: bool = True
) -> list[Outcome]:
    """Compute and commit what the clip lacks.

    Only one process works on a clip at a time; without `wait`, `filelock.Timeout` says that another is.
    """
    outcomes: dict[str, Outcome] = {}  # by recipe's key

    def attempt(group: list[LoadedStage]) -> None:
        """Run one pass, and record how each of its stages fared."""
        first, keys = group[0], [loaded.recipe.key for loaded in group]
        try:
            for parent in first.recipe.lineage:
                if parent.key in outcomes and outcomes[parent.key].result == "failed":
                    raise EgocacheError(f"its upstream stage '{parent.stage}' failed")
            with store.workspace() as workspace:
                results = _run_pass(store, workspace, job, group, lambda share: on_progress(share / len(job.recipes)))
            outcomes.update(zip(keys, results, strict=True))
        except Exception as error:
            check_still_working(first.runtime.device)
            if _stops_every_clip(error):
                raise
            if len(group) > 1 and not isinstance(error, MediaError):  # find out which stage is at fault
                for loaded in group:
                    attempt([loaded])
            elif isinstance(error, NotFiniteError) and first.runtime.precision != "float32":
                first.use_float32("gives values that are not finite")
                attempt(group)
            else:
                log.debug("Clip %s failed", job.clip.id, exc_info=True)
                cause = str(error) if isinstance(error, EgocacheError) else describe_error(error)
                outcomes.update({loaded.recipe.key: job.fail(store, loaded.recipe, cause) for loaded in group})

    with store.lock(f"clip-{digest_json(job.clip.id)}").acquire(blocking=wait):
        missing = [recipe for recipe in job.recipes if not standing(store, recipe, job.clip).group]
        outcomes |= {r.key: Outcome(r.stage, job.clip.id, "reused") for r in job.recipes if r not in missing}
        while pending := worker.load([recipe for recipe in missing if recipe.key not in outcomes]):
            attempt(_next_pass(pending, {key for key, outcome in outcomes.items() if outcome.result == "failed"}))
    return list(outcomes.values())


def _next_pass(pending: list[LoadedStage], failed: set[str]) -> list[LoadedStage]:
    """The first pending stage, with every other that can share its decoding."""
    kind = next((k for k in (FaceStage, AudioStage) if isinstance(pending[0].stage, k)), None)
    group, unavailable = pending[:1], failed | {loaded.recipe.key for loaded in pending[1:]}
    for loaded in pending[1:]:
        needs = {parent.key for parent in loaded.recipe.upstream.values()}
        if kind and isinstance(loaded.stage, kind) and not needs & unavailable:
            group.append(loaded)
            unavailable.remove(loaded.recipe.key)
    return group


def _stops_every_clip(error: Exception) -> bool:
    """Bad input and a full disk end the extraction. A stage that lacks its weights does not stop the other stages."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
    return isinstance(error, InputError) and not isinstance(error, WeightsUnavailable)


def _run_pass(store: Store, folder: Path, job: Job, group: list[LoadedStage], on_progress: OnProgress) -> list[Outcome]:
    started_s = time.perf_counter()
    in_pass = {loaded.recipe.key for loaded in group}
    tasks, outcomes = [], []
    for loaded in group:
        upstream = {
            name: open_upstream(store, parent, job.clip)
            for name, parent in loaded.recipe.upstream.items()
            if parent.key not in in_pass
        }
        clip = ClipData(store, loaded.recipe, job.clip, job.utterances)
        tasks.append(Task(loaded, clip, upstream, folder / loaded.recipe.key, on_progress))
        if "media" in loaded.recipe.reads and loaded.stage.needs_media and not job.clip.media:
            tasks[-1].warnings.append("it has no media; every step is masked")

    if isinstance(group[0].stage, FaceStage):
        face_pass.run(tasks)
    elif isinstance(group[0].stage, AudioStage):
        audio_pass.run(tasks)
    elif isinstance(group[0].stage, DetectionStage):
        _detect(tasks[0], job.whole_s)
    else:
        (task,) = tasks
        task.start(cast(DerivedStage, task.loaded.stage).list_tracks(task.clip, task.upstream))
        for steps in task.loaded.run(lambda stage: stage.compute(task.clip, task.upstream)):
            task.writer.append(steps)
    reads_media = any("media" in loaded.recipe.reads for loaded in group)
    if reads_media and job.clip.refreshed().facets != job.clip.facets:
        raise MediaError("its video changed while it was being read. Run extract again.")

    shared_s = (time.perf_counter() - started_s - sum(task.seconds for task in tasks)) / len(tasks)
    for task in tasks:
        recipe, runtime = task.loaded.recipe, task.loaded.runtime
        job.seal(task.writer, recipe, runtime.device.type, runtime.precision, task.warnings)
        job.commit(store, recipe, task.path)
        outcomes.append(Outcome(recipe.stage, job.clip.id, "computed", "", task.warnings, task.seconds + shared_s))
    return outcomes


def _detect(task: Task, whole_s: float | None) -> None:
    done = 0.0

    def on_time(time_s: float) -> None:
        nonlocal done
        share = min(time_s / whole_s, 1) if whole_s else 0
        task.on_progress(share - done)
        done = share

    found = task.loaded.run(lambda stage: stage.detect(task.clip, task.upstream, on_time))
    task.start(found.tracks)
    for steps in found.steps:
        task.writer.append(steps)
    task.warnings += found.notes
    task.on_progress(1 - done)
