"""The checks of `doctor`. Each returns what it found in words, or raises."""

import json
import os
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
from rich.filesize import decimal

from egocache.api.features import ingest
from egocache.api.runs import train_head
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.graph import STAGES, resolve
from egocache.pipeline.extraction.job import Job
from egocache.pipeline.extraction.runner import run_job
from egocache.pipeline.extraction.worker import Worker, difference
from egocache.support.errors import EgocacheError
from egocache.support.hardware import choose_device, device_name, training_dtype


def device_in_words(name: str) -> str:
    device = choose_device(name)
    return f"{device} ({device_name(device)}), with PyTorch {torch.__version__}"


def file_system(root: Path) -> str:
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


class SampleCache:
    """A scratch cache in `folder`, with one clip of the demo's sample. Heads train on what the stages leave in it."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device, self._store = folder, device, Store(folder / "cache")
        self._timed: dict[str, str] = {}  # by recipe's key
        ingest(str(files("egocache") / "demo/sample"), cache=self._store.root)
        with self._store.workspace() as workspace, self._store.changing_state() as state:
            catalog = Catalog.read(self._store, state.catalog)
            first, *others = sorted(catalog.clips, key=lambda clip: (catalog.clips[clip].split != "train", clip))
            catalog.remove(*others)
            state.catalog = catalog.write(self._store, workspace)
        self._clip, self._utterances = catalog.clips[first], catalog.utterances[first]

    def stage(self, name: str) -> str:
        """Run a stage, after those that it builds on, and describe its times."""
        leader = STAGES.find(name).follows
        wanted = resolve([name, leader] if leader else [name], {})[0]  # it may load its leader's weights late
        for recipe in wanted.lineage:
            if recipe.key not in self._timed:
                self._store.add_recipe(recipe)
                self._timed[recipe.key] = self._time(recipe)
                self._store.choose([recipe])
        return self._timed[wanted.key]

    def _time(self, recipe: Recipe) -> str:
        worker = Worker(self._device, self._folder / "verdicts")  # lasting verdicts rest on the user's own data
        (loaded,), path = worker.load([recipe]), entry_path(self._store, recipe, self._clip)

        def measure() -> tuple[float, Steps]:
            # The first call sets up kernels and checks the precision, so it is short and does not count.
            for utterances in self._utterances[:2], self._utterances:
                shutil.rmtree(path, ignore_errors=True)
                (outcome,) = run_job(self._store, worker, Job(self._clip, utterances, [recipe]))
            if outcome.result == "failed":
                raise EgocacheError(outcome.cause)
            entry = Entry(path, recipe)
            return outcome.seconds, entry.read(entry.rows_in_order)

        seconds, steps = measure()
        if (precision := loaded.runtime.precision) == "float32":
            return f"{seconds:.2f} s in float32" + (f", as it {loaded.fault}" if loaded.fault else "")
        loaded.use_float32()
        float32_seconds, exact = measure()
        return _compared(precision, seconds, float32_seconds, difference(steps, exact) or 0)

    def head(self, name: str) -> str:
        """Train a head, and describe the time of an epoch. The first sets up kernels, so the second is timed."""
        precision = str(training_dtype(choose_device(self._device), is_mixed=True)).removeprefix("torch.")
        if not (exact := self._train(name, is_mixed=False)):
            return "It has no weights to train."
        if precision == "float32":
            return f"{exact[-1]['seconds']:.2f} s in float32"
        mixed = self._train(name, is_mixed=True)
        loss_difference = abs(mixed[0]["loss"] / exact[0]["loss"] - 1)
        return _compared(precision, mixed[-1]["seconds"], exact[-1]["seconds"], loss_difference)

    def _train(self, name: str, is_mixed: bool) -> list[dict[str, float]]:
        out, settings = Path(tempfile.mkdtemp(dir=self._folder)), {"epochs": 2, "mixed_precision": is_mixed}
        train_head(name, out=out, settings=settings, cache=self._store.root, device=self._device)
        return [json.loads(line) for path in out.glob("metrics.jsonl") for line in path.read_text().splitlines()]


def _compared(precision: str, seconds: float, float32_s: float, share: float) -> str:
    return f"{seconds:.2f} s in {precision}, and {float32_s:.2f} s in float32; the results differ by {share:.2%}"
