"""Whether a face is speaking: its mouth moves, and opens as the sound gets louder.

`LipReader` measures that motion, less the head's and the camera's. `Evidence` compares it with the sound.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Resampling
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from torch import Tensor
from torch.nn import functional

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, frame_at
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.detection.speech import STEP_S, Voice, steps_in
from egocache.pipeline.faces import Face, crop_all, times_by_person
from egocache.pipeline.media.colour import tone_mapped
from egocache.pipeline.media.video import stretch_of, stretched, timed_pictures_at
from egocache.support.arrays import Array
from egocache.support.prefetch import batched, prefetched

_Seen = tuple[str, int, float, Face]  # a person, a frame, the time at which its picture came on show, and their face

CONVINCING = 6.0  # this much evidence names a face as the speaker

_STRIDE = 2  # frames: 15 Hz is three samples to a syllable
_LONGEST_STEP = 6  # frames between two pictures that are still compared
_AROUND_S = 0.4  # lips are also read this long before and after speech
_BATCH_FACES = 64
_SURE = 0.7

# Crops are centred between the eyes and the mouth. Lengths are in units of the distance between those.
_CROP_PX, _CROP_SIDE = 40, 2.8
_AXIS = (torch.arange(_CROP_PX) + 0.5 - _CROP_PX / 2) * _CROP_SIDE / _CROP_PX
_Y, _X = torch.meshgrid(_AXIS, _AXIS, indexing="ij")
_MOUTH = torch.exp(-(((_X / 0.5) ** 2 + ((_Y - 0.6) / 0.35) ** 2) ** 2))
_RIGID = torch.exp(-(((_X / 0.8) ** 2 + ((_Y + 0.3) / 0.55) ** 2) ** 2))
_ALIGNMENT_STEPS = 5
_DARKENING = 0.15  # gives the mouth's darkening about the same weight as the lips' parting

_LAGS_S = np.arange(-5, 9) * 0.025  # the lags of the sound behind the picture that are tried
_USUAL_LAG_S = 0.04
_SMOOTH_STEPS = 0.7
_RANGE_DB = 35  # below the nearby peak, changes of loudness are the background's
_WINDOW_S = 1.5
_BRIDGED_S = 0.25  # the longest gap between samples of a mouth that still counts as in sight
_IN_STEP = 0.25  # half the correlation of a speaker's opening with rising loudness; a bystander's is zero
_STILL, _STILL_S = 0.06, 0.5  # a mouth that is slower than this for this long is not speaking
_STILLNESS = 1.0  # the evidence against a still mouth, per step
_MARGIN_STEPS = 3  # lips part before the first sound, and close after the last


class LipMotion(NamedTuple):
    """How one person's mouth moves, in eye-to-mouth distances per second."""

    time_s: Array  # [sample], midway between the two pictures compared
    speed: Array  # [sample], of the mouth, beyond what is left in the rest of the face
    opening: Array  # [sample], positive as the mouth opens


class LipReader:
    """Measures lip motion from pairs of pictures. It does not recognise words."""

    def __init__(self, runtime: Runtime) -> None:
        self._finder = LandmarkFinder(runtime)

    def __call__(
        self, media: Media, boxes: Boxes, speech: Iterable[range], on_time: Callable[[float], None]
    ) -> dict[str, LipMotion]:
        """Each person's lip motion during and just around these steps of speech. Nothing else is decoded."""
        latest: dict[str, tuple[int, float, Array]] = {}  # each person's last frame, its time and its crop
        measured: dict[str, list[Array]] = defaultdict(list)
        for batch in prefetched(batched(_faces_at(media, boxes, _frames_around(speech)), _BATCH_FACES)):
            pairs = []
            for (person, frame, time_s, _), crop in self._crops(batch):
                last_frame, last_s, last_crop = latest.get(person, (frame, time_s, crop))
                if frame - last_frame <= _LONGEST_STEP and time_s > last_s:
                    pairs.append((person, last_s, time_s, last_crop, crop))
                latest[person] = frame, time_s, crop
            if pairs:
                people, first_s, second_s, before, after = map(np.array, zip(*pairs, strict=True))
                rates = _mouth_motion(before, after) / (second_s - first_s)[:, None]
                rows = np.column_stack([(first_s + second_s + 1 / GRID_HZ) / 2, rates])
                for person in set(people.tolist()):
                    measured[person].append(rows[people == person])
            on_time(max(time_s for _, _, time_s, _ in batch))
        return {person: LipMotion(*np.concatenate(measured[person]).T) for person in sorted(measured)}

    def _crops(self, batch: list[_Seen]) -> Iterator[tuple[_Seen, Array]]:
        faces = [face for *_, face in batch]
        points, confidence = self._finder(faces)
        eyes, mouth = points[:, :2].mean(axis=1), points[:, 3:].mean(axis=1)
        side = (_CROP_SIDE * np.linalg.norm(mouth - eyes, axis=1)).clip(min=1)
        crops = crop_all(faces, np.column_stack([(eyes + mouth) / 2, side]), _CROP_PX, Resampling.BILINEAR)
        grey = crops.mean(axis=-1, dtype=np.float32)
        return ((batch[index], grey[index]) for index in np.flatnonzero(confidence >= _SURE))


def _frames_around(speech: Iterable[range]) -> Array:
    times_s = np.array([(run.start, run.stop) for run in speech]).reshape(-1, 2) * STEP_S + (-_AROUND_S, _AROUND_S)
    samples = [np.arange(first, last + 1) for first, last in frame_at(times_s.clip(min=0)) // _STRIDE]
    return _STRIDE * np.unique(np.concatenate([*samples, np.zeros(0, np.int64)]))


def _faces_at(media: Media, boxes: Boxes, frames: Array) -> Iterator[_Seen]:
    in_view, stretch, earlier = defaultdict(list), stretch_of(media), None
    for person, times_ms in times_by_person(boxes).items():
        own = frames[slice(*frames.searchsorted(frame_at(times_ms[[0, -1]] / 1000) + np.array([0, 2])))]
        for frame, box in zip(own.tolist(), boxes.at(person, own) * stretch, strict=True):
            if not np.isnan(box[0]):
                in_view[frame].append((person, box))
    for timed in timed_pictures_at(media, sorted(in_view), tone_map=False):
        if timed.picture is not earlier:  # slow video repeats its pictures
            earlier, shown = timed.picture, stretched(timed.picture, stretch)
            for person, box in in_view[timed.frame]:
                if face := Face.take(shown, box):
                    yield person, timed.frame, timed.time_s, replace(face, patch=tone_mapped(face.patch, media))


@torch.inference_mode()
def _mouth_motion(before: Array, after: Array) -> Array:
    """Pairs of grey crops [n, 40, 40] to speed and opening [n, 2], in eye-to-mouth distances."""
    first, second = (_normalised(torch.from_numpy(crops)) for crops in (before, after))
    down, right = torch.gradient(first, spacing=_CROP_SIDE / _CROP_PX, dim=(1, 2))
    change = _normalised(_aligned(second, first, right, down), blur=False) - first

    def distance_moved(region: Tensor) -> Tensor:
        return (_total(change**2, region) / _total(down**2 + right**2, region).clamp(min=1e-3)).sqrt()

    # As the mouth opens, what is below its middle moves down and what is above moves up a little.
    effect = down * (torch.tanh((_Y - 0.5) / 0.1) + 0.6)
    parting = -_total(change * effect, _MOUTH) / _total(effect**2, _MOUTH).clamp(min=1e-3)
    # The gap that appears is dark, which no motion explains.
    opening = parting - _DARKENING * _total(change, _MOUTH) / _MOUTH.sum()
    return torch.stack([distance_moved(_MOUTH) - distance_moved(_RIGID), opening], dim=1).numpy()


def _aligned(moving: Tensor, fixed: Tensor, right: Tensor, down: Tensor) -> Tensor:
    """`moving`, shifted, turned and scaled until its eyes and nose lie on those of `fixed` (Lucas and Kanade)."""
    one, zero = torch.ones_like(_X), torch.zeros_like(_X)
    fields = torch.stack([torch.stack(pair, -1) for pair in ((one, zero), (zero, one), (_X, _Y), (-_Y, _X))])
    effects = torch.einsum("nyxd,kyxd->nkyx", torch.stack([right, down], -1), fields).flatten(2)
    weighted = effects * _RIGID.flatten()
    solver = torch.linalg.solve(weighted @ effects.mT + torch.eye(len(fields)), weighted)  # [n, 4, pixel]
    places, warped = torch.stack([_X, _Y], -1), moving
    for _ in range(_ALIGNMENT_STEPS):
        correction = (solver @ (fixed - warped).flatten(1)[..., None])[..., 0]
        places = places + torch.einsum("nk,kyxd->nyxd", correction, fields)
        grid = places * 2 / _CROP_SIDE
        warped = functional.grid_sample(moving[:, None], grid, "bicubic", "border", align_corners=False)[:, 0]
    return warped


def _normalised(crops: Tensor, blur: bool = True) -> Tensor:
    """With the brightness and contrast of the eyes and nose taken out, since exposure changes."""
    if blur:
        crops = functional.avg_pool2d(crops[:, None], 3, stride=1, padding=1, count_include_pad=False)[:, 0]
    centred = crops - (_total(crops, _RIGID) / _RIGID.sum())[:, None, None]
    return centred / (_total(centred**2, _RIGID) / _RIGID.sum()).sqrt().clamp(min=1e-3)[:, None, None]


def _total(values: Tensor, region: Tensor) -> Tensor:
    return (values * region).sum(dim=(1, 2))


class Evidence:
    """Scores each face and step by how much likelier it is to be speaking than not. Zero means chance."""

    def __init__(
        self, voice: Voice, lips: Mapping[str, LipMotion], speech: Iterable[range], out_of_sight: float = 0
    ) -> None:
        """`speech` serves to find how far the sound lags the picture. A hidden face scores `out_of_sight` a step."""
        self._level_db, self._lips, self._out_of_sight = voice.level_db, lips, out_of_sight
        self._people = np.array(list(lips), dtype=object)
        self._seen_s = np.array([motion.time_s[[0, -1]] for motion in lips.values()]).reshape(-1, 2)
        support = -0.5 * (_LAGS_S / _USUAL_LAG_S) ** 2
        for steps in speech:
            support += [max(map(_best_stretch, self.during(steps, lag_s).values()), default=0) for lag_s in _LAGS_S]
        self.lag_s = float(_LAGS_S[support.argmax()])

    def during(self, steps: range, lag_s: float | None = None) -> dict[str, Array]:
        """The evidence [step] for each face that is in sight during these steps, by default at the best lag."""
        first = max(steps.start - _MARGIN_STEPS, 0)
        level_db = self._level_db[first : steps.stop + _MARGIN_STEPS]
        rise = np.gradient(gaussian_filter1d(np.maximum(level_db, level_db.max() - _RANGE_DB), _SMOOTH_STEPS))
        times_s = (first + np.arange(len(rise)) + 0.5) * STEP_S - (self.lag_s if lag_s is None else lag_s)
        firsts = np.r_[0, np.arange(steps.start + 1, steps.stop) - first]  # the margins count towards the ends
        in_sight = self._people[(self._seen_s[:, 0] < times_s[-1]) & (self._seen_s[:, 1] > times_s[0])]
        return {
            person: np.add.reduceat(_agreement(self._lips[person], times_s, rise, self._out_of_sight), firsts)
            for person in in_sight
        }


def _best_stretch(scores: Array) -> float:
    """The highest sum of consecutive scores, since a face may speak for only part of the time."""
    totals = np.r_[0, scores.cumsum()]
    return float((totals - np.minimum.accumulate(totals)).max())


def _agreement(lips: LipMotion, times_s: Array, rise: Array, out_of_sight: float) -> Array:
    """Summed over steps, the correlation of a mouth's opening with the rise in loudness, less what chance allows."""
    start, stop = lips.time_s.searchsorted([times_s[0], times_s[-1]])
    known_s, speed, opening = (series[max(start - 1, 0) : stop + 1] for series in lips)
    fenced_s = np.r_[-np.inf, known_s, np.inf]
    after = fenced_s.searchsorted(times_s)
    is_seen = fenced_s[after] - fenced_s[after - 1] <= _BRIDGED_S

    def around(values: Array, window_s: float = _WINDOW_S) -> Array:
        window = steps_in(window_s)
        return uniform_filter1d(values * is_seen, window) / uniform_filter1d(is_seen * 1.0, window).clip(min=1e-6)

    opens = np.interp(times_s, known_s, opening)
    product = opens * rise / np.sqrt((around(opens**2) * around(rise**2)).clip(min=1e-9))
    movement = (around(np.interp(times_s, known_s, speed), _STILL_S) / _STILL).clip(0, 1)
    return np.where(is_seen, movement * product.clip(-3, 3) - _IN_STEP - _STILLNESS * (1 - movement), out_of_sight)
