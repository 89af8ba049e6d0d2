"""Runs jobs on Dask workers that share the cache's file system. Only jobs and their outcomes travel."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import dask.system
from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker

from egocache.cache_schema.coverage import standing
from egocache.cache_schema.store import Store
from egocache.pipeline.extract import Engine
from egocache.pipeline.plan import Job, Outcome, Plan
from egocache.support.errors import InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from egocache.pipeline.worker import Worker

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers


def on_local_cluster(workers: int, device: str) -> Engine:
    def engine(store: Store, plan: Plan, _: Callable[[Job, float], None]) -> Iterator[tuple[Job, list[Outcome]]]:
        devices = _devices(workers, device)
        with local_client(len(devices)) as client:
            log.info("Started %d workers on %s", len(devices), ", ".join(dict.fromkeys(devices)))
            yield from _run(client, store, plan, devices)

    return engine


def on_scheduler(address: str, device: str, wait_s: float) -> Engine:
    def engine(store: Store, plan: Plan, _: Callable[[Job, float], None]) -> Iterator[tuple[Job, list[Outcome]]]:
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address} ({error}). Check the address and port.") from None
        with client:
            try:
                client.wait_for_workers(1, timeout=wait_s)
            except TimeoutError:
                raise InputError(
                    f"The scheduler at {address} has no workers after {wait_s:g} s. Start some with "
                    f"`dask worker {address} --nthreads 1`, or allow longer with --wait SECONDS."
                ) from None
            yield from _run(client, store, plan, [device])

    return engine


@contextmanager
def local_client(workers: int) -> Iterator[Client]:
    """Every port is on loopback: whoever reaches a Dask port can run code as this user."""
    with ExitStack() as stack:
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            memory_limit=0,  # Dask cannot spill a model, and would only pause or kill the worker
            silence_logs=logging.CRITICAL,
            death_timeout=60,
            preload=[_IGNORE_CTRL_C],
        )
        stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(_stop_now, cluster)
        yield client


def _stop_now(cluster: LocalCluster) -> None:
    """A graceful stop waits for the clip in progress, and entries are safe without one."""
    for nanny in cluster.workers.values():
        cluster.sync(nanny.close, timeout=0.5)


def _devices(workers: int, device: str) -> list[str]:
    """One for each worker."""
    import torch

    from egocache.support.hardware import choose_device

    chosen = choose_device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return [f"cuda:{index}" for index in range(min(workers, torch.cuda.device_count()))]
    return [str(chosen)] * workers


def _run(client: Client, store: Store, plan: Plan, devices: list[str]) -> Iterator[tuple[Job, list[Outcome]]]:
    jobs = sorted(plan.jobs, key=lambda job: -job.speech_s)  # long clips first, so that workers end together
    futures = client.map(functools.partial(_work, store, devices), jobs, key="extract", pure=False)
    job_of = dict(zip((future.key for future in futures), jobs, strict=True))
    for future in as_completed(futures, loop=client.loop):
        job = job_of[future.key]
        try:
            outcomes = future.result()
        except KilledWorker:
            outcomes = [
                Outcome(recipe.stage, job.clip.id, "computed")
                if standing(store, recipe, job.clip).group
                else job.fail(store, recipe, "every worker that tried it died. Are they short of memory?")
                for recipe in job.recipes
            ]
        future.release()  # or Dask would run it again if its worker died
        yield job, outcomes


def _work(store: Store, devices: list[str], job: Job) -> list[Outcome]:
    from egocache.pipeline.job import run_job

    dask_worker = get_worker()
    if not store.root.is_dir():
        raise InputError(f"Worker {dask_worker.address} cannot see {store.root}. Use a shared file system.")
    index = int(dask_worker.name) if len(devices) > 1 else 0  # a local cluster numbers its workers
    return run_job(store, _worker(devices[index], len(devices)), job, on_progress=lambda _: None)


@functools.cache
def _worker(device: str, neighbours: int) -> "Worker":
    import torch

    from egocache.pipeline.worker import Worker

    torch.set_num_threads(max(1, dask.system.CPU_COUNT // neighbours))  # Dask would leave it at one
    return Worker(device)
