"""Runs a function over items on Dask workers that share a file system. Only items and results travel."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from egocache.support.errors import InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers


@dataclass(frozen=True)
class Cluster:
    """Either `workers` local processes, or the cluster of a running `scheduler`."""

    workers: int | None
    scheduler: str | None
    wait_s: float

    @classmethod
    def requested(cls, workers: int | None, scheduler: str | None, wait_s: float) -> "Cluster | None":
        if workers is not None and (scheduler or workers < 1):
            raise InputError("Give either --workers N, with N at least 1, or --scheduler ADDRESS.")
        return cls(workers, scheduler, wait_s) if workers or scheduler else None

    def map(
        self, function: Callable[[Item, str], Result], items: Sequence[Item], device: str
    ) -> Iterator[tuple[Item, Result | None]]:
        """Each item with `function(item, device)`, as it finishes; None if it killed every worker that tried.

        An item whose worker dies is run again, so the function must be idempotent.
        """
        from distributed import KilledWorker, as_completed

        devices = _devices(self.workers, device) if self.workers else [device]
        with self._connect(len(devices)) as client:

            def attempt(batch: Sequence[Item]) -> Iterator[tuple[Item, Result | None]]:
                futures = [client.submit(_call, function, devices, item, pure=False) for item in batch]
                item_of = {future.key: item for future, item in zip(futures, batch, strict=True)}
                for future in as_completed(futures, loop=client.loop):
                    try:
                        result = future.result()
                    except KilledWorker:
                        result = None
                    future.release()  # or Dask would run it again if its worker died
                    yield item_of[future.key], result

            suspects = []
            for item, result in attempt(items):
                if result is None:
                    suspects.append(item)
                else:
                    yield item, result
            for item in suspects:  # Dask also blames the items that were waiting on a worker when it died
                yield from attempt([item])

    def _connect(self, workers: int) -> AbstractContextManager["Client"]:
        return _joined_client(self.scheduler, self.wait_s) if self.scheduler else local_client(workers)


@contextmanager
def local_client(workers: int) -> Iterator["Client"]:
    """Every port is on loopback: whoever reaches a Dask port can run code as this user."""
    from distributed import Client, LocalCluster

    log.info("Starting %d workers", workers)
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            memory_limit=0,  # Dask cannot spill a model, and would only pause or kill the worker
            silence_logs=logging.CRITICAL,
            preload=[_IGNORE_CTRL_C],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            yield client
        finally:  # a graceful stop waits for the work in progress, and what is stored is safe without one
            for nanny in cluster.workers.values():
                cluster.sync(nanny.close, timeout=0.5)


@contextmanager
def _joined_client(address: str, wait_s: float) -> Iterator["Client"]:
    from distributed import Client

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
        yield client


def _devices(workers: int, device: str) -> list[str]:
    """One for each local worker."""
    import torch

    from egocache.support.hardware import choose_device

    chosen = choose_device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return [f"cuda:{index}" for index in range(min(workers, torch.cuda.device_count()))]
    return [str(chosen)] * workers


_one_at_a_time = threading.Lock()  # a worker's threads share its cores, its models and torch's random state


def _call(function: Callable[[Item, str], Result], devices: list[str], item: Item) -> Result:
    import dask.system
    import torch
    from distributed import get_worker

    index = int(get_worker().name) if len(devices) > 1 else 0  # a local cluster numbers its workers
    with _one_at_a_time:
        torch.set_num_threads(max(1, dask.system.CPU_COUNT // len(devices)))  # Dask would leave it at one
        return function(item, devices[index])
