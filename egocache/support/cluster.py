"""Runs a function over items on Dask workers that share a file system. Only items and results travel."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from egocache.support.errors import EgocacheError, InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_POLL_S = 0.2
_TIMEOUT_S = 5  # to connect, or to fetch a result
_MOST_GPUS_LOST_TO_AN_ITEM = 2
_RUN_AGAIN = "Finished work is kept, so run the same command again."
_one_at_a_time = threading.Lock()  # a worker's threads share its cores, its models and torch's random state


@dataclass(frozen=True)
class Cluster:
    """Either `workers` local processes, or the cluster of a running `scheduler`."""

    workers: int | None
    scheduler: str | None
    wait_s: float  # how long a scheduler may be without workers

    @classmethod
    def requested(cls, workers: int | None, scheduler: str | None, wait_s: float) -> "Cluster | None":
        """What the options ask for. None means that the work is done in this process."""
        if workers is not None and (scheduler or workers < 1):
            raise InputError("Give either --workers N, with N at least 1, or --scheduler ADDRESS.")
        return cls(workers, scheduler, wait_s) if workers or scheduler else None

    def map(
        self, function: Callable[[Item, str], Result], items: Sequence[Item], device: str
    ) -> Iterator[tuple[Item, Result | None]]:
        """Each item with `function(item, device)`, as it finishes; None if it killed every worker that tried it.

        An item whose worker dies or loses its GPU is run again, so the function must be idempotent.
        """
        devices = _devices(self.workers, device) if self.workers else [device]
        with _joined_client(self.scheduler) if self.scheduler else local_client(len(devices)) as client:
            submit = partial(client.submit, _call, function, devices, pure=False)
            try:
                yield from _dispatch(items, submit, _Workers(self, client, len(devices)))
            except CancelledError:
                raise EgocacheError(f"The Dask scheduler has stopped, or cancelled the work. {_RUN_AGAIN}") from None


class _Reply(NamedTuple):
    """What a worker sends back for an item."""

    worker: str
    device: str  # empty if the GPU was unusable before the item began
    result: Any = None
    gpu_fault: str = ""


class _Workers:
    """Reports the workers' devices, retires those whose GPU has failed, and notices when none is left."""

    def __init__(self, cluster: Cluster, client: "Client", local_count: int) -> None:
        self._cluster, self._client, self._local_count = cluster, client, local_count
        self._reported: set[str] = set()
        self._faults: dict[str, str] = {}  # of the retired workers
        self._waited_s, self._has_had_one = 0.0, False  # the wait counts from the last result

    def hear(self, reply: _Reply) -> bool:
        """Returns whether the item brought down a GPU that had worked."""
        if reply.device and reply.worker not in self._reported:
            self._reported.add(reply.worker)
            log.info("Worker %s computes on %s", reply.worker, reply.device)
        if not reply.gpu_fault:
            self._waited_s = 0
        if not reply.gpu_fault or reply.worker in self._faults:
            return False
        # It fails fastest, so Dask would hand it nearly every item. `retire_workers` would spare the last worker.
        self._faults[reply.worker] = reply.gpu_fault
        log.warning("Worker %s is retired, and its work goes to the others. %s", reply.worker, reply.gpu_fault)
        self._client.run(_close_worker, workers=[reply.worker], on_error="ignore")
        return bool(reply.device)

    def wait(self) -> None:
        """Pause briefly. Raises once there has been no worker for as long as the user allows."""
        time.sleep(_POLL_S)
        address, wait_s = self._cluster.scheduler, self._cluster.wait_s
        advice = next(reversed(self._faults.values()), f"{_RUN_AGAIN} To allow for a queue, pass --wait SECONDS.")
        if not address and len(self._faults) == self._local_count:
            raise EgocacheError(f"No worker is left. {advice}")
        try:
            if not address or self._client.nthreads():  # a local worker that dies is started again
                self._has_had_one = True
                return
        except OSError:
            raise CancelledError from None
        if not self._waited_s:
            log.info("The scheduler has no workers. Waiting up to %g s for one.", wait_s)
        self._waited_s += _POLL_S
        if self._waited_s > wait_s and self._has_had_one:
            raise EgocacheError(f"The last worker at {address} has gone, and none came within {wait_s:g} s. {advice}")
        if self._waited_s > wait_s:
            raise InputError(
                f"The scheduler at {address} has no workers after {wait_s:g} s. Start some with "
                f"`dask worker {address} --nthreads 1`, or allow longer with --wait SECONDS."
            )


def _dispatch(items: Sequence[Item], submit: Callable[[Item], Any], workers: _Workers) -> Iterator[tuple[Item, Any]]:
    from distributed import KilledWorker

    pending = {index: submit(item) for index, item in enumerate(items)}
    gpus_lost, alone = Counter[int](), None
    suspects: list[int] = []  # Dask also blames the items that were waiting on a worker when it died
    while pending or suspects:
        if not pending:
            alone = suspects.pop()
            pending[alone] = submit(items[alone])
        workers.wait()
        replies: dict[int, _Reply | None] = {}  # all are fetched before a worker is retired, as its own go with it
        for index in (index for index, future in pending.items() if future.done()):
            try:
                replies[index] = pending[index].result(timeout=_TIMEOUT_S)
            except TimeoutError:  # the result went with its worker, and is being computed again
                pass
            except KilledWorker:
                replies[index] = None
        for index, reply in replies.items():
            pending.pop(index).release()  # or Dask would run it again if its worker died
            gpus_lost[index] += workers.hear(reply) if reply else 0
            if reply is None and index != alone:
                suspects.append(index)
            elif reply and reply.gpu_fault and gpus_lost[index] < _MOST_GPUS_LOST_TO_AN_ITEM:
                pending[index] = submit(items[index])
            else:
                yield items[index], reply.result if reply else None


@contextmanager
def local_client(workers: int) -> Iterator["Client"]:
    """A cluster on this machine. Every port is on loopback: whoever reaches a Dask port can run code as this user."""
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
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],  # on Ctrl-C, we stop them
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            yield client
        finally:  # a graceful stop would wait for the work in progress, and what is stored is safe without one
            for nanny in list(cluster.workers.values()):
                cluster.sync(nanny.close, timeout=0.5)


def _joined_client(address: str) -> "Client":
    """It does not wait for a worker, since an adaptive cluster starts none until there is work."""
    from distributed import Client

    try:
        return Client(address, timeout=_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two are about TLS settings
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address and port and, for tls://, the "
            "certificates in Dask's configuration."
        ) from None


def _devices(workers: int, device: str) -> list[str]:
    """One device for each local worker. No GPU is opened here, as it may be set to admit only one process."""
    import torch

    from egocache.support.hardware import choose_device

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus and device in ("auto", "cuda"):
        return gpus[:workers]
    return [device if device in gpus else str(choose_device(device))] * workers


def _call(function: Callable[[Item, str], Any], devices: list[str], item: Item) -> _Reply:
    """Runs on a worker."""
    import dask.system
    import torch
    from distributed import get_worker

    from egocache.support.hardware import DeviceError, check_still_working, choose_device, device_name

    worker, name = get_worker(), ""
    with _one_at_a_time:
        torch.set_num_threads(max(1, dask.system.CPU_COUNT // len(devices)))  # Dask would leave it at one
        try:
            device = choose_device(devices[int(worker.name) if len(devices) > 1 else 0])  # local workers are numbered
            name = f"{device} ({device_name(device)})"
            result = function(item, str(device))
            check_still_working(device)  # the function may have taken the GPU's failure for the item's
        except DeviceError as error:
            return _Reply(worker.address, name, gpu_fault=str(error))
    return _Reply(worker.address, name, result)


def _close_worker(dask_worker: Any) -> None:
    """Runs on a worker, which is then not started again."""
    dask_worker.loop.add_callback(dask_worker.close, executor_wait=False)
