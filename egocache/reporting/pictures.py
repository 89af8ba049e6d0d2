"""What the backbones saw of an utterance: its face and lips, cut again by the stages' own code."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from egocache.cache_schema.annotations import Boxes, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.timing import GRID_HZ, frame_at, frames_of
from egocache.pipeline.builtin.clip import ClipLips, lip_squares
from egocache.pipeline.extraction.face_pass import take_face
from egocache.pipeline.faces import Face, squares_around
from egocache.pipeline.media.video import pictures_at
from egocache.reporting.overlay import draw_pose

_SHOWN_PX = 144
_DRAWN_PX = 2 * _SHOWN_PX  # Pillow's lines are jagged until they are scaled down
_FACE_MARGIN = 1.3


@dataclass(frozen=True)
class Sample:
    time_s: float
    face: str  # a data URL; with the landmarks and the pose, where the cache has them
    lips: str  # a data URL, or empty without the `clip` stage
    remark: str


@dataclass(frozen=True)
class FaceRecipes:
    """The recipes whose input or output can be drawn."""

    lips: Recipe | None
    landmarks: Recipe | None
    pose: Recipe | None

    @classmethod
    def among(cls, recipes: Iterable[Recipe]) -> "FaceRecipes":
        by_stage = {recipe.stage: recipe for recipe in in_order(recipes)}
        lips = by_stage.get("clip")
        poses = [recipe for recipe in by_stage.values() if "rotation" in recipe.columns]
        landmarks = lips.upstream["landmarks"] if lips else by_stage.get("landmarks")
        return cls(lips, landmarks, poses[-1] if poses else None)


def take_samples(cache: Cache, recipes: Iterable[Recipe], clip: Clip, spans: Sequence[Span]) -> dict[Span, Sample]:
    """One frame of each utterance in which the speaker is in view. The video is opened once."""
    if not clip.media or clip.has_stale_detections:
        return {}
    ready = FaceRecipes.among(recipe for recipe in in_order(recipes) if standing(cache.store, recipe, clip).group)
    boxes = read_boxes(cache.store, clip.annotations["faces"])
    stage = ClipLips(ClipLips.Settings.parse(ready.lips.settings if ready.lips else {}, "stage 'clip'"))
    max_gap_s = 0 if clip.media.is_segment else stage.settings.max_gap_s
    chosen = sorted((frame, span) for span in spans for frame in _middle_frame(boxes, span, stage, max_gap_s))
    samples = {}
    for picture, (frame, span) in zip(pictures_at(clip.media, [frame for frame, _ in chosen]), chosen, strict=True):
        (box,) = boxes.at(span.speaker, np.array([frame]), max_gap_s)
        if picture is not None and (face := take_face(stage, clip.media, picture, box)):
            landmarks, pose = (_step_at(cache, recipe, clip, span, frame) for recipe in (ready.landmarks, ready.pose))
            lips = remark = ""
            if ready.lips and landmarks:
                (square,) = lip_squares([face], landmarks, stage.settings.margin)
                lips = _data_url(face.crop(square, _SHOWN_PX, Image.Resampling.BICUBIC))
                remark = "" if landmarks.present[0] else "no landmarks: lips cut from the box"
            samples[span] = Sample(frame / GRID_HZ, _data_url(_annotated(face, landmarks, pose)), lips, remark)
    return samples


def _middle_frame(boxes: Boxes, span: Span, stage: ClipLips, max_gap_s: float) -> list[int]:
    """Of the frames that have a face and that the lip encoder was given; empty if there are none."""
    frames = np.array(frames_of(span.start_ms, span.end_ms)[:: stage.frame_stride])
    in_view = frames[~np.isnan(boxes.at(span.speaker, frames, max_gap_s)[:, 0])]
    return in_view[len(in_view) // 2 :][:1].tolist()


def _step_at(cache: Cache, recipe: Recipe | None, clip: Clip, span: Span, frame: int) -> Steps | None:
    if recipe is None:
        return None
    entry = cache.entry(recipe, clip.id)
    steps = entry.read(entry.rows_of(span))
    is_wanted = frame_at(steps.time_s) == frame
    return steps[is_wanted] if is_wanted.any() else None


def _annotated(face: Face, landmarks: Steps | None, pose: Steps | None) -> Image.Image:
    square = squares_around(face.box[None])[0] * (1, 1, _FACE_MARGIN if face.has_surroundings else 1)
    image = face.crop(square, _DRAWN_PX, Image.Resampling.BICUBIC)
    draw, centre = ImageDraw.Draw(image), np.full(2, _DRAWN_PX / 2)
    if pose and pose.present[0]:
        draw_pose(draw, pose.columns["rotation"][0], centre, 0.4 * _DRAWN_PX)
    if landmarks and landmarks.present[0]:
        for point in centre + (landmarks.columns["values"].reshape(5, 2) - square[:2]) * _DRAWN_PX / square[2]:
            draw.circle(point.tolist(), 5, "white", outline="black")
    return image


def _data_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.resize((_SHOWN_PX, _SHOWN_PX), Image.Resampling.LANCZOS).save(encoded, "WEBP", quality=80)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
