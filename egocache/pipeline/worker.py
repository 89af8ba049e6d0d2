"""The stages loaded in one process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from egocache.cache_schema.recipe import Recipe
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.graph import build
from egocache.pipeline.stage import Stage
from egocache.support.hardware import choose_device, fastest_dtype
from egocache.support.terminal import log


@dataclass
class LoadedStage:
    recipe: Recipe
    stage: Stage
    runtime: Runtime
    batch_size: int

    def in_batches(self, count: int, encode: Callable[[slice], None]) -> None:
        """Calls `encode` on slices of `range(count)`. Running out of GPU memory halves the batch for good."""
        start = 0
        while start < count:
            stop = min(start + self.batch_size, count)
            try:
                encode(slice(start, stop))
                start = stop
            except torch.OutOfMemoryError:
                if stop - start == 1:
                    raise
                self.batch_size = (stop - start) // 2
                log.warning("%s ran out of GPU memory; its batch is now %d", self.recipe.stage, self.batch_size)


class Worker:
    def __init__(self, device: str) -> None:
        self.device = choose_device(device)
        self._loaded: dict[str, LoadedStage] = {}

    def load(self, recipes: Sequence[Recipe]) -> list[LoadedStage]:
        """Each recipe is loaded once."""
        for recipe in recipes:
            if recipe.key not in self._loaded:
                is_mixed = recipe.settings.get("precision") == "auto"
                runtime = Runtime(self.device, fastest_dtype(self.device) if is_mixed else torch.float32)
                stage = build(recipe)
                stage.load(runtime)
                self._loaded[recipe.key] = LoadedStage(recipe, stage, runtime, stage.batch_sizes[self.device.type])
        return [self._loaded[recipe.key] for recipe in recipes]
