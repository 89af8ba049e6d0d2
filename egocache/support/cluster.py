"""Runs a function over items on Dask workers that share a file system. Only items and results travel."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from egocache.support.errors import EgocacheError, InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5
_POLL_S = 0.5
_GATHER_TIMEOUT_S = 10
_MOST_GPUS_LOST_TO_AN_ITEM = 2
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers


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
        connection = _joined_client(self.scheduler, self.wait_s) if self.scheduler else local_client(len(devices))
        with connection as client:
            dispatcher = _Dispatcher(self, client, function, devices)
            suspects = []
            try:
                for item, result in dispatcher.run(items):
                    if result is None:
                        suspects.append(item)
                    else:
                        yield item, result
                for item in suspects:  # Dask also blames the items that were waiting on a worker when it died
                    yield from dispatcher.run([item])
            except CancelledError:
                raise EgocacheError(f"The Dask scheduler has stopped, or cancelled the work. {_RUN_AGAIN}") from None


_RUN_AGAIN = "Finished work is kept, so run the same command again."


class _LostGpu(NamedTuple):
    """What a worker returns in place of a result when its GPU cannot compute."""

    worker: str
    cause: str
    during_item: bool  # it worked until this item


class _Dispatcher(Generic[Item, Result]):
    """Hands out items, retires workers whose GPU has failed, and notices when no worker is left."""

    def __init__(
        self, cluster: Cluster, client: "Client", function: Callable[[Item, str], Result], devices: list[str]
    ) -> None:
        self._cluster, self._client, self._function, self._devices = cluster, client, function, devices
        self._reported: set[str] = set()
        self._retired: dict[str, str] = {}  # worker -> cause
        self._waited_s = 0.0  # without workers, since one last began an item
        self._polled_s = time.monotonic()
        self._topic = f"egocache-{uuid.uuid4().hex}"
        client.subscribe_topic(self._topic, self._on_report)

    def run(self, items: Sequence[Item]) -> Iterator[tuple[Item, Result | None]]:
        from distributed import KilledWorker

        finished: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        pending: dict[int, Future[Any]] = {}  # Dask drops a future that nobody refers to
        gpus_lost = Counter[int]()

        def submit(index: int) -> None:
            arguments = self._function, self._devices, self._topic, items[index]
            pending[index] = self._client.submit(_call, *arguments, pure=False)
            pending[index].add_done_callback(lambda future: finished.put((index, future)))

        for index in range(len(items)):
            submit(index)
        while pending:
            try:
                index, future = finished.get(timeout=_POLL_S)
                result = future.result(timeout=_GATHER_TIMEOUT_S)
            except Empty:
                self._check_for_workers()
                continue
            except TimeoutError:  # the result went with its worker, and is being computed again
                self._check_for_workers()
                finished.put((index, future))
                continue
            except KilledWorker:
                result = None
            pending.pop(index).release()  # or Dask would run it again if its worker died
            if not isinstance(result, _LostGpu):
                yield items[index], result
                continue
            self._retire(result)
            gpus_lost[index] += result.during_item
            if gpus_lost[index] < _MOST_GPUS_LOST_TO_AN_ITEM:
                submit(index)
            else:
                yield items[index], None

    def _on_report(self, event: tuple[float, dict[str, str]]) -> None:
        self._waited_s, report = 0, event[1]
        if report["worker"] not in self._reported:
            self._reported.add(report["worker"])
            log.info("Worker %s computes on %s", report["worker"], report["device"])

    def _retire(self, lost: _LostGpu) -> None:
        """A worker with a failed GPU fails fastest, so Dask would hand it nearly every item."""
        if lost.worker not in self._retired:
            self._retired[lost.worker] = lost.cause
            log.warning("Worker %s is retired, and its work goes to the others. %s", lost.worker, lost.cause)
        self._client.retire_workers([lost.worker], close_workers=True)

    def _check_for_workers(self) -> None:
        causes = list(self._retired.values())
        if not self._cluster.scheduler:  # a local worker that dies is started again, unless it was retired
            if len(causes) == len(self._devices):
                raise EgocacheError(f"No worker is left. {causes[-1]}")
            return
        elapsed_s = time.monotonic() - self._polled_s
        self._polled_s += elapsed_s
        with_workers = self._client.status == "running" and self._client.nthreads()
        if with_workers:
            return
        if not self._waited_s:
            log.warning("No worker is left. Waiting up to %g s for another.", self._cluster.wait_s)
        self._waited_s += min(elapsed_s, _GATHER_TIMEOUT_S)
        if self._waited_s > self._cluster.wait_s:
            raise EgocacheError(
                f"The scheduler at {self._cluster.scheduler} has had no workers for {self._cluster.wait_s:g} s. "
                + (causes[-1] if causes else f"{_RUN_AGAIN} To allow for a queue, pass --wait SECONDS.")
            )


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
            preload=[_IGNORE_CTRL_C],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            yield client
        finally:  # a graceful stop would wait for the work in progress, and what is stored is safe without one
            for nanny in list(cluster.workers.values()):
                cluster.sync(nanny.close, timeout=0.5)


@contextmanager
def _joined_client(address: str, wait_s: float) -> Iterator["Client"]:
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two are about TLS settings
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address and port and, for tls://, the "
            "certificates in Dask's configuration."
        ) from None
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
    """One device for each local worker. No GPU is opened here, as it may be set to admit only one process."""
    import torch

    from egocache.support.hardware import choose_device

    count = torch.cuda.device_count()
    if count and device in ("auto", "cuda"):
        return [f"cuda:{index}" for index in range(min(workers, count))]
    is_a_gpu = device in [f"cuda:{index}" for index in range(count)]
    return [device if is_a_gpu else str(choose_device(device))] * workers


_one_at_a_time = threading.Lock()  # a worker's threads share its cores, its models and torch's random state


def _call(function: Callable[[Item, str], Result], devices: list[str], topic: str, item: Item) -> Result | _LostGpu:
    """Runs on a worker."""
    import dask.system
    import torch
    from distributed import get_worker

    from egocache.support.hardware import DeviceError, check_still_working, choose_device, device_name

    worker, has_begun = get_worker(), False
    index = int(worker.name) if len(devices) > 1 else 0  # a local cluster numbers its workers
    with _one_at_a_time:
        torch.set_num_threads(max(1, dask.system.CPU_COUNT // len(devices)))  # Dask would leave it at one
        try:
            device, has_begun = choose_device(devices[index]), True
            worker.log_event(topic, {"worker": worker.address, "device": f"{device} ({device_name(device)})"})
            result = function(item, str(device))
            check_still_working(device)  # the function may have taken the GPU's failure for the item's
        except DeviceError as error:
            return _LostGpu(worker.address, str(error), has_begun)
    return result
