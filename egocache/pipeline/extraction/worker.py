"""The stages that one process has loaded, each in the fastest precision that agrees with float32."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from platformdirs import user_state_path

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Recipe
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.extraction.graph import build
from egocache.pipeline.stage import Stage
from egocache.pipeline.stage.detection import Detection
from egocache.support.arrays import Array
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError
from egocache.support.files import write_atomically
from egocache.support.hardware import check_still_working, choose_device, device_name, fastest_dtype
from egocache.support.registry import blamed
from egocache.support.terminal import log

Output = TypeVar("Output")

# The largest `difference` that counts as agreement. For embeddings, 0.05 is a cosine of 0.999, and 0.1 of 0.995.
TOLERANCES = {"float16": 0.05, "bfloat16": 0.05, "int8": 0.1}
_TEXT_WEIGHT = 0.25  # one token that flips can change the rest of its utterance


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
            output = _in_memory(output)
        except Exception as error:  # such as an operation that has no kernel in this precision
            if self._is_trusted() or isinstance(error, torch.OutOfMemoryError | EgocacheError | OSError):
                raise
            output = None
        self._in_float32 = self._in_float32 or self._load(may_reduce=False)
        exact = _in_memory(work(self._in_float32[0]))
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


def _in_memory(output: Output) -> Output:
    """A stage's output with its generators run to their ends, so that it can be read twice."""
    if isinstance(output, Detection):
        return cast(Output, output._replace(steps=list(output.steps)))
    return cast(Output, list(output)) if isinstance(output, Iterator) else output


def difference(reduced: object, exact: object) -> float | None:
    """How far two outputs' `values` are apart: the rows' mean distance, as a share of the exact rows' mean length.

    It is infinite if the reduced values are not finite or have other steps. It is None if there is nothing to judge
    by: no steps, no words, only zeros, or values that are not finite in float32 either.
    """
    ours, theirs = (list(_values_in(output)) for output in (reduced, exact))
    if [rows.shape for rows in ours] != [rows.shape for rows in theirs]:
        return math.inf
    if not sum(rows.size for rows in theirs):
        return None
    left, right = np.concatenate(ours), np.concatenate(theirs)
    if right.dtype.kind in "OUT":
        heard, said = (" ".join(texts.flat).split() for texts in (left, right))
        return _TEXT_WEIGHT * (1 - SequenceMatcher(a=heard, b=said, autojunk=False).ratio()) if heard or said else None
    left, right = (rows.astype(float).reshape(len(rows), -1) for rows in (left, right))
    distance, length = (float(np.linalg.norm(rows, axis=1).mean()) for rows in (left - right, right))
    if not 0 < length < math.inf:
        return None
    return distance / length if math.isfinite(distance) else math.inf


def _values_in(output: Any) -> Iterator[Array]:
    """The unmasked rows of `values` in each piece of what `encode`, `compute` or `detect` returned."""
    if isinstance(output, Steps):
        yield from _values_in({**output.columns, "present": output.present})
    elif isinstance(output, Mapping):
        # An `UtteranceStage` names its windows' arrays as it likes.
        values = np.atleast_1d(output["values"] if "values" in output else next(iter(output.values()), []))
        yield values[np.broadcast_to(np.asarray(output.get("present", True), bool), len(values))]
    else:
        for piece in output.steps if isinstance(output, Detection) else output:
            yield from _values_in(piece)
