"""The two ways to run a plan's jobs: in this process, and on Dask. Each yields the jobs as they finish.

What needs torch is imported late, so that a run with nothing to do does not wait for it.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator

from filelock import Timeout

from egocache.cache_schema.coverage import standing
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.job import Job, Outcome, Plan
from egocache.support.cluster import Cluster
from egocache.support.errors import InputError
from egocache.support.terminal import log

Finished = Iterator[tuple[Job, list[Outcome]]]


def in_process(store: Store, plan: Plan, device: str, advance: Callable[[Job, float], None]) -> Finished:
    """Run the jobs one after another. `advance(job, share)` is told of each share of a job that is done."""
    from egocache.pipeline.extraction.runner import run_job
    from egocache.pipeline.extraction.worker import Worker
    from egocache.support.hardware import device_name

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
    from egocache.pipeline.extraction.runner import _lasting_worker as lasting_worker
    from egocache.pipeline.extraction.runner import run_job

    if not store.root.is_dir():
        raise InputError(f"A worker cannot see {store.root}. Put the cache on a file system that all share.")
    return run_job(store, lasting_worker(device), job)
