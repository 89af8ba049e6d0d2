"""What the backbones saw of an utterance: its face and lips, cut again by the stages' own code."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from egocache.cache_schema.annotations import Span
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
from egocache.pipeline.media.video import pictures_at, quickest_frames
from egocache.pipeline.stage import FaceSettings
from egocache.reporting.overlay import draw_pose

_SHOWN_PX = 144
_DRAWN_PX = 2 * _SHOWN_PX  # Pillow's lines are jagged until they are scaled down
_FACE_MARGIN = 1.3
_CUTTING = {*FaceSettings.model_fields, "frame_stride"}


@dataclass(frozen=True)
class Sample:
    time_s: float
    speaker: str
    face: str  # a data URL; with the landmarks and the pose, where the cache has them
    lips: str  # a data URL, or empty where no lip stage encoded this frame
    remark: str


@dataclass(frozen=True)
class FaceRecipes:
    """The recipes whose input or output can be drawn."""

    lips: Recipe | None
    landmarks: Recipe | None
    pose: Recipe | None

    @classmethod
    def among(cls, recipes: Iterable[Recipe]) -> "FaceRecipes":
        ordered = in_order(recipes)[::-1]
        lips = next((recipe for recipe in ordered if recipe.traits.lip_margin is not None), None)
        landmarks = next((r for r in (lips.lineage if lips else ordered) if r.traits.role == "landmarks"), None)
        return cls(lips, landmarks, next((recipe for recipe in ordered if "rotation" in recipe.columns), None))


def take_samples(
    cache: Cache, recipes: Iterable[Recipe], clip: Clip, wanted: Sequence[Sequence[Span]], most_decoded: float
) -> dict[Span, Sample]:
    """One picture for each list of spans in `wanted`: of the first whose speaker is in view at a frame within reach.

    A frame is within reach if it is at most `most_decoded` frames after a keyframe. If none is, the nearest is taken.
    """
    if not clip.media or clip.has_stale_detections:
        return {}
    ready = FaceRecipes.among(recipe for recipe in in_order(recipes) if standing(cache.store, recipe, clip).group)
    boxes = read_boxes(cache.store, clip.annotations["faces"])
    # A user's lip stage has settings of its own. Those that every face stage has decide how a face is cut.
    settings = ready.lips.all_settings if ready.lips else {}
    stage = ClipLips(ClipLips.Settings.parse({k: settings[k] for k in settings.keys() & _CUTTING}, "the lip stage"))
    max_gap_s = 0 if clip.media.is_segment else stage.settings.max_gap_s
    keyframes = np.array(quickest_frames(clip.media), dtype=np.int64)

    def choose(spans: Sequence[Span]) -> list[tuple[int, Span]]:
        options = []
        for span in spans:
            frames = np.array(frames_of(span.start_ms, span.end_ms)[:: stage.frame_stride])
            frames = frames[~np.isnan(boxes.at(span.speaker, frames, max_gap_s)[:, 0])]
            decoded = frames - np.r_[0, keyframes][keyframes.searchsorted(frames, side="right")]
            if len(near := frames[(decoded <= most_decoded) | (not len(keyframes))]):
                return [(int(near[len(near) // 2]), span)]
            if len(frames):
                options.append((decoded.min(), int(frames[decoded.argmin()]), span))
        return [(frame, span) for _, frame, span in sorted(options)[:1]]

    chosen = sorted(choice for spans in wanted for choice in choose(spans))
    samples = {}
    for picture, (frame, span) in zip(pictures_at(clip.media, [frame for frame, _ in chosen]), chosen, strict=True):
        (box,) = boxes.at(span.speaker, np.array([frame]), max_gap_s)
        if picture is not None and (face := take_face(stage, clip.media, picture, box)):
            landmarks, pose = (_step_at(cache, recipe, clip, span, frame) for recipe in (ready.landmarks, ready.pose))
            lips = remark = ""
            if ready.lips and landmarks:
                (square,) = lip_squares([face], landmarks, ready.lips.traits.lip_margin or 0)
                lips = _data_url(face.crop(square, _SHOWN_PX, Image.Resampling.BICUBIC))
                remark = "" if landmarks.present[0] else "no landmarks: lips cut from the box"
            face_url = _data_url(_annotated(face, landmarks, pose))
            samples[span] = Sample(frame / GRID_HZ, span.speaker, face_url, lips, remark)
    return samples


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
