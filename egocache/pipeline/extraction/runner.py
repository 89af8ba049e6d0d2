"""Carries out a job: all the work on one clip. It can be repeated after a crash, or run twice at once."""

import errno
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from egocache.cache_schema.committing import commit_entry, seal_entry
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.entry import NotFiniteError
from egocache.cache_schema.store import Store
from egocache.pipeline.backbones.weights import WeightsUnavailable
from egocache.pipeline.extraction import audio_pass, face_pass
from egocache.pipeline.extraction.job import Job, Outcome, open_upstream
from egocache.pipeline.extraction.task import Task
from egocache.pipeline.extraction.worker import LoadedStage, Worker
from egocache.pipeline.stage import AudioStage, DerivedStage, FaceStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.detection import DetectionStage
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError, InputError, MediaError
from egocache.support.hardware import check_still_working
from egocache.support.plugin_code import describe_error
from egocache.support.terminal import log


def run_job(
    store: Store, worker: Worker, job: Job, on_progress: Callable[[float], None], wait: bool = True
) -> list[Outcome]:
    """Compute and commit what the clip lacks. `on_progress` takes shares of the job.

    Only one process works on a clip at a time; without `wait`, `filelock.Timeout` says that another is.
    """
    with store.lock(f"clip-{digest_json(job.clip.id)}").acquire(blocking=wait):
        missing = [recipe for recipe in job.recipes if not standing(store, recipe, job.clip).group]
        outcomes = {r.key: Outcome(r.stage, job.clip.id, "reused") for r in job.recipes if r not in missing}
        pending = worker.load(missing)
        may_share = True
        while pending:
            failed = {key for key, outcome in outcomes.items() if outcome.result == "failed"}
            group = _next_pass(pending, failed) if may_share else pending[:1]
            results: list[Outcome] | None
            if blockers := [parent.stage for parent in pending[0].recipe.lineage if parent.key in failed]:
                group = pending[:1]
                results = _fail(store, job, group, f"its upstream stage '{blockers[0]}' failed")
            else:
                results = _attempt(store, job, group, lambda share: on_progress(share / len(job.recipes)))
            if results is None:
                may_share = False
                continue
            outcomes |= {loaded.recipe.key: result for loaded, result in zip(group, results, strict=True)}
            pending = [loaded for loaded in pending if loaded.recipe.key not in outcomes]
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


def _attempt(
    store: Store, job: Job, group: list[LoadedStage], on_progress: Callable[[float], None]
) -> list[Outcome] | None:
    """Run one pass, and record any failure. Returns None if several stages shared it, so that each is tried alone."""
    try:
        with store.workspace() as workspace:
            return _run_pass(store, workspace, job, group, on_progress)
    except Exception as error:
        check_still_working(group[0].runtime.device)
        if _stops_every_clip(error):
            raise
        if len(group) == 1 and isinstance(error, NotFiniteError) and group[0].runtime.precision != "float32":
            group[0].fall_back("gives values that are not finite")
            return _attempt(store, job, group, on_progress)
        if len(group) > 1 and not isinstance(error, MediaError):
            return None
        log.debug("Clip %s failed", job.clip.id, exc_info=True)
        cause = str(error) if isinstance(error, EgocacheError) else describe_error(error)
        return _fail(store, job, group, cause)


def _stops_every_clip(error: Exception) -> bool:
    """Bad input and a full disk end the extraction. A stage that lacks its weights does not stop the other stages."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
    return isinstance(error, InputError) and not isinstance(error, WeightsUnavailable)


def _fail(store: Store, job: Job, group: Sequence[LoadedStage], cause: str) -> list[Outcome]:
    return [job.fail(store, loaded.recipe, cause) for loaded in group]


def _run_pass(
    store: Store, workspace: Path, job: Job, group: list[LoadedStage], on_progress: Callable[[float], None]
) -> list[Outcome]:
    started_s = time.perf_counter()
    in_pass = {loaded.recipe.key for loaded in group}
    tasks = []
    for loaded in group:
        upstream = {
            name: open_upstream(store, parent, job.clip)
            for name, parent in loaded.recipe.upstream.items()
            if parent.key not in in_pass
        }
        clip = ClipData(store, loaded.recipe, job.clip, job.utterances)
        tasks.append(Task(loaded, clip, upstream, workspace / loaded.recipe.key, on_progress))
        if "media" in loaded.recipe.reads and loaded.stage.needs_media and not job.clip.media:
            tasks[-1].warnings.append("it has no media; every step is masked")

    if isinstance(group[0].stage, FaceStage):
        face_pass.run(tasks)
    elif isinstance(group[0].stage, AudioStage):
        audio_pass.run(tasks)
    elif isinstance(group[0].stage, DetectionStage):
        _detect(tasks[0], job.whole_s)
    else:
        _derive(tasks[0])
    reads_media = any("media" in loaded.recipe.reads for loaded in group)
    if reads_media and job.clip.refreshed().facets != job.clip.facets:
        raise MediaError("its video changed while it was being read. Run extract again.")

    shared_s = (time.perf_counter() - started_s - sum(task.seconds for task in tasks)) / len(tasks)
    return [_commit(store, job, task, task.seconds + shared_s) for task in tasks]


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


def _derive(task: Task) -> None:
    task.start(cast(DerivedStage, task.loaded.stage).list_tracks(task.clip, task.upstream))
    for steps in task.loaded.run(lambda stage: stage.compute(task.clip, task.upstream)):
        task.writer.append(steps)


def _commit(store: Store, job: Job, task: Task, seconds: float) -> Outcome:
    recipe, runtime = task.loaded.recipe, task.loaded.runtime
    seal_entry(task.writer, recipe, job.clip, runtime.device.type, runtime.precision, task.warnings)
    commit_entry(store, task.path, recipe, job.clip)
    return Outcome(recipe.stage, job.clip.id, "computed", warnings=task.warnings, seconds=seconds)
