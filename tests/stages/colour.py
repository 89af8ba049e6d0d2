"""A cheap face stage: the mean colour in the box, times a gain that a side file may hold."""

from pathlib import Path

import numpy as np
from PIL.Image import Resampling

from egocache.cache_schema.recipe import Column
from egocache.pipeline.faces import boxes_of, crop_all, squares_around
from egocache.pipeline.stage import FaceSettings, FaceStage


class Colour(FaceStage):
    file_settings = ("weights",)

    class Settings(FaceSettings):
        weights: str | None = None
        offset: float = 0

    def files(self):
        return {"weights": Path(self.settings.weights)} if self.settings.weights else {}

    def columns(self):
        return {"values": Column.of("float16", feature=3)}

    def load(self, runtime):
        self.gain = float(self.files()["weights"].read_text()) if self.settings.weights else 1.0

    def encode(self, faces, upstream):
        crops = crop_all(faces, squares_around(boxes_of(faces)), 4, Resampling.BOX)
        return {"values": self.gain * np.mean(crops, axis=(1, 2)) + self.settings.offset}
