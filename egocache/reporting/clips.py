"""What is shown of one clip: whose face was in view, the words, and the crops that the backbones saw."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from egocache.cache_schema.annotations import MAX_GAP_S, UNKNOWN_SPEAKER, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.timing import GRID_HZ, frame_at, frames_of
from egocache.heads.scoring.scored_split import in_view
from egocache.pipeline.builtin.clip import ClipLips, lip_squares
from egocache.pipeline.extraction.face_pass import take_face
from egocache.pipeline.faces import Face, squares_around
from egocache.pipeline.media.video import pictures_at, quickest_frames
from egocache.pipeline.stage import FaceSettings
from egocache.support.arrays import Array

_TIMELINE_STEPS = 2000  # gaps in a face track that are shorter than one of these are not drawn
_SHOWN_PX = 144
_DRAWN_PX = 2 * _SHOWN_PX  # Pillow's lines are jagged until they are scaled down
_FACE_MARGIN = 1.3
_AXIS_COLOURS = "#ff453a", "#30d158", "#3d9bff"  # across the face, down it, and out of it
_NEAR_KEYFRAME = 3  # the most frames after one


@dataclass(frozen=True)
class Presence:
    """Whose face is in view in one clip."""

    shares: dict[Span, float]  # of its frames, for each utterance of a known speaker other than the wearer
    stretches_ms: dict[str, list[tuple[int, int]]]  # by person
    frames: int  # of those utterances
    missing_frames: int

    @classmethod
    def of(cls, cache: Cache, clip: Clip) -> "Presence":
        if not clip.media:
            return cls({}, {}, 0, 0)
        boxes = read_boxes(cache.store, clip.annotations["faces"])
        by_speaker: dict[str, list[Span]] = {}
        for span, *_ in cache.catalog.utterances[clip.id]:
            if span.speaker not in (clip.wearer, UNKNOWN_SPEAKER):
                by_speaker.setdefault(span.speaker, []).append(span)
        has_face: dict[Span, Array] = {}  # each [frame]
        for speaker, spans in by_speaker.items():  # one look-up for each speaker is far quicker than one for each span
            frames = [np.array(frames_of(span.start_ms, span.end_ms)) for span in spans]
            ends = np.cumsum([len(each) for each in frames])
            has_face |= zip(spans, np.split(in_view(boxes, speaker, np.concatenate(frames)), ends[:-1]), strict=True)
        tracks_ms = np.split(boxes.time_ms, np.flatnonzero(np.diff(boxes.person)) + 1) if len(boxes) else []
        return cls(
            shares={span: float(each.mean()) for span, each in has_face.items()},
            stretches_ms=dict(zip(boxes.people, map(_stretches_ms, tracks_ms), strict=True)),
            frames=sum(map(len, has_face.values())),
            missing_frames=sum(int((~each).sum()) for each in has_face.values()),
        )


def _stretches_ms(times_ms: Array) -> list[tuple[int, int]]:
    gaps = np.flatnonzero(np.diff(times_ms) > max(1000 * MAX_GAP_S + 1, times_ms[-1] / _TIMELINE_STEPS))
    starts_ms, ends_ms = times_ms[np.r_[0, gaps + 1]], times_ms[np.r_[gaps, -1]] + 1000 // GRID_HZ
    return list(zip(starts_ms.tolist(), ends_ms.tolist(), strict=True))


def texts_of(cache: Cache, recipes: Iterable[Recipe], clip: Clip) -> dict[Span, str]:
    """Each utterance's words: those of a stage that transcribes, if one is among the recipes, else the dataset's."""
    texts = {span: text for span, text, _ in cache.catalog.utterances[clip.id]}
    for recipe in in_order(recipes):
        if recipe.traits.role == "words" and standing(cache.store, recipe, clip).group:
            entry = cache.entry(recipe, clip.id)
            steps = entry.read(entry.rows_in_order)
            heard = zip(steps.track, steps.columns["values"].ravel(), strict=True)
            texts |= {span: text for track, text in heard if isinstance(span := entry.tracks[track], Span) and text}
    return texts


@dataclass(frozen=True)
class Sample:
    """A face and its lips at one frame, cut again by the stages' own code."""

    time_s: float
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
    cache: Cache, recipes: Iterable[Recipe], clip: Clip, wanted: Sequence[Sequence[Span]], near_keyframes: bool
) -> dict[Span, Sample]:
    """One picture for each list of utterances in `wanted`: of the first whose speaker is in view at an encoded frame.

    With `near_keyframes`, only frames that are quick to decode are considered.
    """
    if not clip.media or clip.has_stale_detections:
        return {}
    ready = FaceRecipes.among(recipe for recipe in in_order(recipes) if standing(cache.store, recipe, clip).group)
    boxes = read_boxes(cache.store, clip.annotations["faces"])
    # A user's lip stage has settings of its own. Those that every face stage has decide how a face is cut.
    settings = ready.lips.all_settings if ready.lips else {}
    cutting = {name: settings[name] for name in settings.keys() & {*FaceSettings.model_fields, "frame_stride"}}
    stage = ClipLips(ClipLips.Settings.parse(cutting, "the lip stage"))
    max_gap_s = 0 if clip.media.is_segment else stage.settings.max_gap_s
    keyframes = quickest_frames(clip.media) if near_keyframes else []
    quick = {keyframe + later for keyframe in keyframes for later in range(_NEAR_KEYFRAME + 1)}
    chosen = []
    for spans in wanted:
        for span in spans:
            encoded = frames_of(span.start_ms, span.end_ms)[:: stage.frame_stride]
            frames = np.array(sorted(quick.intersection(encoded)) if quick else encoded)
            if len(frames) and len(seen := frames[~np.isnan(boxes.at(span.speaker, frames, max_gap_s)[:, 0])]):
                chosen.append((int(seen[0 if quick else len(seen) // 2]), span))
                break
    chosen.sort()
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
            samples[span] = Sample(frame / GRID_HZ, _data_url(_annotated(face, landmarks, pose)), lips, remark)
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


def axis_tips(rotation: Array) -> Array:
    """[axis, 2]: where the head's three unit axes point in the picture, from a pose stage's rotation [3, 3]."""
    y_down = np.array([1.0, -1.0, 1.0])
    return (y_down[:, None] * rotation * y_down)[:, :2]


def draw_pose(draw: ImageDraw.ImageDraw, rotation: Array, centre: Array, length_px: float) -> None:
    for tip, colour in zip(centre + length_px * axis_tips(rotation), _AXIS_COLOURS, strict=True):
        draw.line([*centre.tolist(), *tip.tolist()], colour, width=max(round(length_px / 18), 2))


def _data_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.resize((_SHOWN_PX, _SHOWN_PX), Image.Resampling.LANCZOS).save(encoded, "WEBP", quality=80)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
