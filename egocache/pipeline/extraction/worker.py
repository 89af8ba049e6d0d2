"""The stages loaded in one process."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from egocache.cache_schema.recipe import Recipe
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.extraction.graph import build
from egocache.pipeline.stage import Stage
from egocache.support.hardware import choose_device, fastest_dtype
from egocache.support.registry import blamed


@dataclass
class LoadedStage:
    recipe: Recipe
    stage: Stage
    runtime: Runtime


class Worker:
    def __init__(self, device: str) -> None:
        self.device = choose_device(device)
        self._loaded: dict[str, LoadedStage] = {}

    def load(self, recipes: Sequence[Recipe]) -> list[LoadedStage]:
        """Each recipe is loaded once."""
        for recipe in recipes:
            if recipe.key not in self._loaded:
                is_mixed = recipe.settings.get("precision") == "auto"
                stage = build(recipe)
                dtype = fastest_dtype(self.device) if is_mixed else torch.float32
                runtime = Runtime(self.device, dtype, stage.batch_sizes[self.device.type])
                with blamed(type(stage), f"Stage '{recipe.stage}' cannot be loaded"):
                    stage.load(runtime)
                self._loaded[recipe.key] = LoadedStage(recipe, stage, runtime)
        return [self._loaded[recipe.key] for recipe in recipes]
