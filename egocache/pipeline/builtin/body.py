"""ResNet-18, or another image model, on every participant's body, with the body's place (SICNet, section 2.2)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.backbones.image_model import ImageModel, ImageSettings, Library, WithImageModel
from egocache.pipeline.backbones.weights import RESNET_18
from egocache.pipeline.faces import Face
from egocache.pipeline.media.video import Picture
from egocache.pipeline.stage.clip_data import ClipData
from egocache.pipeline.stage.face import ParticipantSettings, ParticipantStage, Sightings
from egocache.support.arrays import Array, Floats
from egocache.support.markers import Precision

# In face heights, as a face's width changes when it turns.
_BODY_WIDTH = 3.2
_BODY_HEIGHT = 7.0
_HAIR_HEIGHT = 0.4


class Body(WithImageModel, ParticipantStage):
    reads = ("media", "framing", "spans", "faces", "bodies")
    needs_picture = True
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 8, "cuda": 256}  # more would not fit a CPU's cache

    class Settings(ImageSettings, ParticipantSettings):
        model: str = Field(RESNET_18.repository, description="A Hub name or a local folder")
        library: Library = "timm"
        precision: Precision = "auto"

    def columns(self) -> dict[str, Column]:
        return {
            "values": Column.of("float16", feature=ImageModel.of(self.settings).width),
            "box": Column.of("float32", xywh=4),  # the part in view, as shares of the picture's width and height
            "from_face": Column.of("bool"),
        }

    def sightings(self, clip: ClipData) -> dict[str, Sightings]:
        faces = clip.faces
        return self.sightings_among(clip, clip.bodies, replace(faces, xywh=bodies_under(faces.xywh)))

    def cut(self, picture: Picture, box: Floats, media: Media) -> Face | None:
        """Stretch the part in view to the model's size now, to spare memory. A centre crop would lose the head."""
        start, stop = np.clip([box[:2], box[:2] + box[2:]], 0, picture.shape[1::-1])
        body = Face.take(picture, np.r_[start, stop - start], patch_side=1) if (stop > start).all() else None
        return body and body.box_only(self._encoder.size_px, self._encoder.resample)

    def encode(self, faces: Sequence[Face], upstream: Mapping[str, Steps]) -> dict[str, Array]:
        return {
            "values": self._encoder(np.stack([np.asarray(body.patch) for body in faces])),
            "box": np.stack([body.place for body in faces]),
            "from_face": np.array([body.is_estimated for body in faces]),
        }


def bodies_under(faces: Array) -> Array:
    """From face boxes [n, 4], the boxes of upright people from their hair to about their knees."""
    x, y, width, height = faces.T
    left, top = x + (width - _BODY_WIDTH * height) / 2, y - _HAIR_HEIGHT * height
    return np.column_stack([left, top, _BODY_WIDTH * height, _BODY_HEIGHT * height])
