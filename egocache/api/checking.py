"""Checking that this machine can do the work, and how fast."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from egocache.api.features import ingest
from egocache.api.opening import Location, cache_path, open
from egocache.api.runs import train_head
from egocache.cache_schema.store import Store
from egocache.support.errors import EgocacheError, InputError
from egocache.support.plugin_code import describe_error
from egocache.support.registry import name_of
from egocache.support.terminal import log, table

Result = Literal["ok", "failed", "not checked"]


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    details: str


@dataclass(frozen=True)
class Checkup:
    checks: list[Check]
    failed: int
    not_checked: int

    def describe(self) -> str:
        return (
            f"{table(('Check', 'Result', 'Details'), ((c.name, c.result, c.details) for c in self.checks))}\n"
            f"{self.failed} failed, and {self.not_checked} could not be checked. Times are for one short synthetic "
            "clip; `egocache extract --dry-run` times your own data."
        )


class _NotCheckedError(Exception):
    """What a check needs is not on this machine."""


def doctor(
    *, only: Sequence[str] = (), download: bool = False, cache: Location | None = None, device: str = "auto"
) -> Checkup:
    """Check the device, the cache's file system and the weights, then run and time every stage and head.

    Each is run on a synthetic clip in a temporary folder, in its fastest precision and in float32. The cache is left
    as it is.

    Args:
        only: run just these stages and heads, given by name or as Python files.
        download: fetch missing weights (up to 3 GB). Without it, the stages that need them are not checked.
    """
    from egocache.heads.head import HEADS
    from egocache.pipeline.backbones.weights import MODELS
    from egocache.pipeline.extraction.graph import STAGES

    names = [only] if isinstance(only, str) else list(only)
    heads = [name for name in names if HEADS.offers(name)] if names else HEADS.names()
    stages = [name for name in names if name not in heads] if names else STAGES.names()
    kinds = {name: STAGES.find(name) for name in stages}
    checks = [_check("device", partial(_device, device)), _check("cache", partial(_file_system, cache_path(cache)))]
    if checks[0].result == "ok":
        with tempfile.TemporaryDirectory(prefix="egocache-") as folder, _downloads(allowed=download):
            trial = _Trial(Path(folder), device)
            for name, kind in kinds.items():
                if names or kind.role != "evaluation noise":  # the same network again, many times over
                    checks.append(_check(f"stage {name_of(name)}", partial(trial.stage, name, kind.follows)))
            checks += [_check(f"head {name_of(name)}", partial(trial.head, name)) for name in heads]
    else:
        checks.append(Check("stages and heads", "not checked", "They need a device that works."))
    for model in MODELS:
        found = model.find()
        details = str(found) if found else f"Not on this machine. It comes from {model.source}."
        checks.append(Check(f"weights of {model.name}", "ok" if found else "not checked", details))
    results = [check.result for check in checks]
    return Checkup(checks, results.count("failed"), results.count("not checked"))


def _check(name: str, attempt: Callable[[], str]) -> Check:
    log.info("Checking %s", name)
    try:
        return Check(name, "ok", attempt())
    except _NotCheckedError as error:
        return Check(name, "not checked", str(error))
    except Exception as error:  # finding these is the point
        log.debug("%s failed", name, exc_info=True)
        return Check(name, "failed", str(error) if isinstance(error, EgocacheError) else describe_error(error))


def _device(name: str) -> str:
    import torch

    from egocache.support.hardware import choose_device, device_name

    device = choose_device(name)
    return f"{device} ({device_name(device)}), with PyTorch {torch.__version__}"


def _file_system(root: Path) -> str:
    """Tries what a writer needs (locks, renames and syncs) in a temporary cache on the same file system."""
    store = Store(root)
    if not store.is_unused():
        store.state()
    folder = next(path for path in (store.work, store.root, *store.root.parents) if path.is_dir())
    if not os.access(folder, os.W_OK):
        raise EgocacheError(f"{folder} is read-only, so features can be read from it but not extracted into it.")
    with tempfile.TemporaryDirectory(prefix=".egocache-", suffix=".partial", dir=folder) as temporary:
        Store(temporary).create()
    return f"{store.root} can be written and locked, and has {decimal(shutil.disk_usage(folder).free)} free"


@contextmanager
def _downloads(allowed: bool) -> Iterator[None]:
    before = os.environ.get("EGOCACHE_DOWNLOADS", "")
    os.environ["EGOCACHE_DOWNLOADS"] = before if allowed else "none"
    try:
        yield
    finally:
        os.environ["EGOCACHE_DOWNLOADS"] = before


@contextmanager
def _quiet() -> Iterator[None]:
    """Remarks about a clip and runs that the user never sees would only confuse."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


class _Trial:
    """A scratch cache with one clip of the demo's sample. Heads train on what the stages have left in it."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device, self._store = folder, device, Store(folder / "cache")
        self._timed: dict[str, str] = {}  # recipe's key -> details
        with _quiet():
            ingest(str(files("egocache") / "demo/sample"), cache=self._store.root)
        catalog = open(self._store.root).catalog
        self._clip, *others = sorted(catalog.clips.values(), key=lambda clip: (clip.split != "train", clip.id))
        self._utterances = catalog.utterances[self._clip.id]
        for clip in others:
            catalog.remove(clip.id)
        with self._store.workspace() as workspace, self._store.changing_state() as state:
            state.catalog = catalog.write(self._store, workspace)

    def stage(self, name: str, leader: str | None) -> str:
        from egocache.pipeline.backbones.weights import WeightsUnavailable
        from egocache.pipeline.extraction.graph import resolve
        from egocache.pipeline.extraction.job import Job
        from egocache.pipeline.extraction.timing import time_stage

        try:
            wanted = resolve([name, leader] if leader else [name], {})[0]  # it may load its leader's weights late
            for recipe in wanted.lineage:
                if recipe.key not in self._timed:
                    job = Job(self._clip, self._utterances, [recipe])
                    timing = time_stage(self._store, job, self._device, self._folder / "verdicts")
                    self._store.choose([recipe])
                    self._timed[recipe.key] = timing.describe()
        except WeightsUnavailable as error:
            is_our_choice = "EGOCACHE_DOWNLOADS is none" in str(error)
            advice = "Its weights are not on this machine. `egocache doctor --download` fetches up to 3 GB."
            raise _NotCheckedError(advice if is_our_choice else str(error)) from None
        return self._timed[wanted.key]

    def head(self, name: str) -> str:
        from egocache.pipeline.extraction.timing import Timing
        from egocache.support.hardware import choose_device, training_dtype

        precision = str(training_dtype(choose_device(self._device), is_mixed=True)).removeprefix("torch.")
        if not (exact := self._train(name, is_mixed=False)):
            return "It has no weights to train."
        mixed = exact if precision == "float32" else self._train(name, is_mixed=True)
        difference = None if mixed is exact else abs(mixed[0]["loss"] / exact[0]["loss"] - 1)
        return "An epoch takes " + Timing(precision, mixed[-1]["seconds"], exact[-1]["seconds"], difference).describe()

    def _train(self, name: str, is_mixed: bool) -> list[dict[str, float]]:
        """The records of two epochs. The first sets up kernels, so the second gives the time."""
        out, settings = Path(tempfile.mkdtemp(dir=self._folder)), {"epochs": 2, "mixed_precision": is_mixed}
        try:
            with _quiet():
                train_head(name, out=out, settings=settings, cache=self._store.root, device=self._device)
        except InputError as error:
            raise _NotCheckedError(str(error).replace(str(self._store.root), "the trial").splitlines()[0]) from None
        return [json.loads(line) for path in out.glob("metrics.jsonl") for line in path.read_text().splitlines()]
