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
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from egocache.support.errors import EgocacheError, InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 5
_POLL_S = 0.2
_GATHER_TIMEOUT_S = 5
_MOST_GPUS_LOST_TO_AN_ITEM = 2
_RUN_AGAIN = "Finished work is kept, so run the same command again."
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
        with _joined_client(self.scheduler) if self.scheduler else local_client(len(devices)) as client:
            try:
                yield from _Dispatcher(self, client, function, devices).run(items)
            except CancelledError:
                raise EgocacheError(f"The Dask scheduler has stopped, or cancelled the work. {_RUN_AGAIN}") from None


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
        self._is_waiting = False
        self._topic = f"egocache-{uuid.uuid4().hex}"
        client.subscribe_topic(self._topic, self._on_report)

    def run(self, items: Sequence[Item]) -> Iterator[tuple[Item, Result | None]]:
        pending = {index: self._submit(item) for index, item in enumerate(items)}
        gpus_lost = Counter[int]()
        suspects: list[int] = []  # Dask also blames the items that were waiting on a worker when it died
        alone = None
        while pending or suspects:
            if not pending:
                alone = suspects.pop()
                pending[alone] = self._submit(items[alone])
            time.sleep(_POLL_S)
            self._check_for_workers()
            for index, result in self._take_finished(pending):
                if isinstance(result, _LostGpu) and result.worker not in self._retired:
                    self._retire(result)
                    gpus_lost[index] += result.during_item
                if result is None and index != alone:
                    suspects.append(index)
                elif not isinstance(result, _LostGpu):
                    yield items[index], result
                elif gpus_lost[index] < _MOST_GPUS_LOST_TO_AN_ITEM:
                    pending[index] = self._submit(items[index])
                else:
                    yield items[index], None

    def _submit(self, item: Item) -> "Future[Any]":
        return self._client.submit(_call, self._function, self._devices, self._topic, item, pure=False)

    def _take_finished(self, pending: dict[int, "Future[Any]"]) -> Iterator[tuple[int, Any]]:
        """Removes the futures that are done, and yields their results: None for one whose workers all died."""
        from distributed import KilledWorker

        for index, future in list(pending.items()):
            if future.done():
                try:
                    result = future.result(timeout=_GATHER_TIMEOUT_S)
                except TimeoutError:  # the result went with its worker, and is being computed again
                    continue
                except KilledWorker:
                    result = None
                pending.pop(index).release()  # or Dask would run it again if its worker died
                yield index, result

    def _on_report(self, event: tuple[float, dict[str, str]]) -> None:
        self._waited_s, report = 0, event[1]
        if report["worker"] not in self._reported:
            self._reported.add(report["worker"])
            log.info("Worker %s computes on %s", report["worker"], report["device"])

    def _retire(self, lost: _LostGpu) -> None:
        """A worker with a failed GPU fails fastest, so Dask would hand it nearly every item."""
        self._retired[lost.worker] = lost.cause
        log.warning("Worker %s is retired, and its work goes to the others. %s", lost.worker, lost.cause)
        # `retire_workers` would leave the last worker running while it holds a result.
        self._client.run(_close_worker, workers=[lost.worker], on_error="ignore")

    def _check_for_workers(self) -> None:
        """Raises once there has been no worker for as long as the user allows."""
        address, wait_s, causes = self._cluster.scheduler, self._cluster.wait_s, list(self._retired.values())
        if not address:  # a local worker that dies is started again, unless it was retired
            if len(causes) == len(self._devices):
                raise EgocacheError(f"No worker is left. {causes[-1]}")
            return
        was_waiting = self._is_waiting
        try:
            self._is_waiting = not self._client.nthreads()
        except OSError:
            raise CancelledError from None
        if not self._is_waiting:
            return
        if not was_waiting:
            log.info("The scheduler has no workers. Waiting up to %g s for one.", wait_s)
        self._waited_s += _POLL_S
        if self._waited_s <= wait_s:
            return
        if not (self._reported or causes):
            raise InputError(
                f"The scheduler at {address} has no workers after {wait_s:g} s. Start some with "
                f"`dask worker {address} --nthreads 1`, or allow longer with --wait SECONDS."
            )
        advice = causes[-1] if causes else f"{_RUN_AGAIN} To allow for a queue, pass --wait SECONDS."
        raise EgocacheError(f"The last worker at {address} has gone, and none came within {wait_s:g} s. {advice}")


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


def _joined_client(address: str) -> "Client":
    """It does not wait for a worker, since an adaptive cluster starts none until there is work."""
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two are about TLS settings
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address and port and, for tls://, the "
            "certificates in Dask's configuration."
        ) from None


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


def _close_worker(dask_worker: Any) -> None:
    """Runs on a worker, which is then not started again."""
    dask_worker.loop.add_callback(dask_worker.close, executor_wait=False)
