"""The stages that one process has loaded, each in the fastest precision that agrees with float32."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_state_path

from egocache.cache_schema.recipe import Recipe
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.extraction.agreement import TOLERANCES, Output, difference, in_memory
from egocache.pipeline.extraction.graph import build
from egocache.pipeline.stage import Stage
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError
from egocache.support.files import write_atomically
from egocache.support.hardware import check_still_working, choose_device, device_name, fastest_dtype
from egocache.support.registry import blamed
from egocache.support.terminal import log


class LoadedStage:
    """A stage that is ready to compute. Call it through `run`, which checks its precision.

    The verdict, which is the precision to use, is kept in the folder `verdicts` for this recipe, kind of device and
    version of PyTorch. Later processes then load one copy of the model, not two.
    """

    def __init__(self, recipe: Recipe, device: torch.device, verdicts: Path) -> None:
        self.recipe, self._device = recipe, device
        self._verdict_file = verdicts / digest_json([recipe.key, device_name(device), torch.__version__])
        self._verdict = self.fault = ""
        with suppress(OSError):
            self._verdict = self._verdict_file.read_text()
        self._in_float32: tuple[Stage, Runtime] | None = None
        may_reduce = recipe.traits.reduced_precision and self._verdict != "float32"
        self.stage, self.runtime = self._load(may_reduce)

    def run(self, work: Callable[[Any], Output]) -> Output:
        """`work(stage)`. Until there is a verdict on a reduced precision, the work is done in float32 too."""
        output: Output | None
        try:
            output = work(self.stage)
            if self._is_trusted():
                return output
            output = in_memory(output)
        except Exception as error:  # such as an operation that has no kernel in this precision
            if self._is_trusted() or isinstance(error, torch.OutOfMemoryError | EgocacheError | OSError):
                raise
            output = None
        self._in_float32 = self._in_float32 or self._load(may_reduce=False)
        exact = in_memory(work(self._in_float32[0]))
        found = None if output is None else difference(output, exact)
        if output is None or (found or 0) > TOLERANCES[self.runtime.precision]:
            self.use_float32("fails" if output is None else "gives other values")
            return exact
        if found is not None:
            self._remember(self.runtime.precision)
        return output

    def use_float32(self, fault: str = "") -> None:
        """From here on, and in later processes on this kind of device. `fault` is that of the reduced precision."""
        if fault:
            self.fault = f"{fault} in {self.runtime.precision} on {device_name(self._device)}"
            log.warning("Stage '%s' %s, so it runs in float32.", self.recipe.stage, self.fault)
        self.stage, self.runtime = self._in_float32 or self._load(may_reduce=False)
        self._remember("float32")

    def _is_trusted(self) -> bool:
        return self.runtime.precision in ("float32", self._verdict)  # a backbone may take up int8 at its first call

    def _load(self, may_reduce: bool) -> tuple[Stage, Runtime]:
        stage = build(self.recipe)
        dtype = fastest_dtype(self._device) if may_reduce else torch.float32
        runtime = Runtime(self._device, dtype, stage.batch_sizes[self._device.type], allows_int8=may_reduce)
        try:
            with blamed(type(stage), f"Stage '{self.recipe.stage}' cannot be loaded"):
                stage.load(runtime)
        except Exception:
            check_still_working(self._device)
            raise
        return stage, runtime

    def _remember(self, verdict: str) -> None:
        self._verdict, self._in_float32 = verdict, None
        with suppress(OSError):  # the next process will check again
            self._verdict_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._verdict_file, verdict.encode())


class Worker:
    """One device, and the stages that have been loaded onto it."""

    def __init__(self, device: str, verdicts: Path | None = None) -> None:
        self.device = choose_device(device)
        self._verdicts = verdicts or user_state_path("egocache") / "precision"
        self._loaded: dict[str, LoadedStage] = {}

    def load(self, recipes: Sequence[Recipe]) -> list[LoadedStage]:
        """These recipes' stages. Each is loaded once."""
        for recipe in recipes:
            if recipe.key not in self._loaded:
                self._loaded[recipe.key] = LoadedStage(recipe, self.device, self._verdicts)
        return [self._loaded[recipe.key] for recipe in recipes]


lasting_worker = functools.cache(Worker)  # on Dask, so that a process keeps its models from one job to the next
