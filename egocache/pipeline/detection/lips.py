"""How each face's mouth moves, once the motion of the head and the camera is taken out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional

from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, frame_at
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.detection.evidence import LipMotion
from egocache.pipeline.detection.speech import STEP_S
from egocache.pipeline.faces import Face, crop_all
from egocache.pipeline.media.colour import tone_mapped
from egocache.pipeline.media.video import stretch_of, stretched, timed_pictures_at, transfer_of
from egocache.support.arrays import Array
from egocache.support.prefetch import batched, prefetched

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


class _Seen(NamedTuple):
    person: str
    frame: int
    time_s: float  # at which its picture came on show
    face: Face


class LipReader:
    """Measures lip motion from pairs of pictures. It does not recognise words."""

    def __init__(self, runtime: Runtime) -> None:
        self._finder = LandmarkFinder(runtime)

    def __call__(
        self, media: Media, boxes: Boxes, speech: Iterable[range], on_time: Callable[[float], None]
    ) -> dict[str, LipMotion]:
        """Each person's lip motion during and just around these steps of speech. Nothing else is decoded."""
        frames = _frames_around(speech)
        if not (len(boxes) and len(frames)):
            return {}
        latest: dict[str, tuple[_Seen, Array]] = {}  # each person's last face and its crop
        measured: dict[str, list[Array]] = defaultdict(list)
        for batch in prefetched(batched(_faces_at(media, boxes, frames), _BATCH_FACES)):
            pairs = []
            for seen, crop in self._crops(batch):
                if seen.person in latest:
                    earlier, earlier_crop = latest[seen.person]
                    if seen.frame - earlier.frame <= _LONGEST_STEP and seen.time_s > earlier.time_s:
                        pairs.append((seen.person, earlier.time_s, seen.time_s, earlier_crop, crop))
                latest[seen.person] = seen, crop
            if pairs:
                people, first_s, second_s, before, after = map(np.array, zip(*pairs, strict=True))
                rates = mouth_motion(before, after) / (second_s - first_s)[:, None]
                rows = np.column_stack([(first_s + second_s + 1 / GRID_HZ) / 2, rates])
                for person in set(people.tolist()):
                    measured[person].append(rows[people == person])
            latest = {name: last for name, last in latest.items() if batch[-1].frame - last[0].frame <= _LONGEST_STEP}
            on_time(batch[-1].time_s)
        return {person: LipMotion(*np.concatenate(measured[person]).T) for person in sorted(measured)}

    def _crops(self, batch: list[_Seen]) -> Iterator[tuple[_Seen, Array]]:
        faces = [seen.face for seen in batch]
        points, confidence = self._finder(faces)
        eyes, mouth = points[:, :2].mean(axis=1), points[:, 3:].mean(axis=1)
        side = (_CROP_SIDE * np.linalg.norm(mouth - eyes, axis=1)).clip(min=1)
        crops = crop_all(faces, np.column_stack([(eyes + mouth) / 2, side]), _CROP_PX, Resampling.BILINEAR)
        grey = crops.mean(axis=-1, dtype=np.float32)
        return ((batch[index], grey[index]) for index in np.flatnonzero(confidence >= _SURE))


def _frames_around(speech: Iterable[range]) -> npt.NDArray[np.int64]:
    times_s = np.array([(run.start, run.stop) for run in speech]).reshape(-1, 2) * STEP_S + (-_AROUND_S, _AROUND_S)
    samples = [np.arange(first, last + 1) for first, last in frame_at(times_s.clip(min=0)) // _STRIDE]
    return _STRIDE * np.unique(np.concatenate([*samples, np.zeros(0, np.int64)]))


def _faces_at(media: Media, boxes: Boxes, frames: npt.NDArray[np.int64]) -> Iterator[_Seen]:
    rows = []
    starts = boxes.person.searchsorted(np.arange(len(boxes.people) + 1))
    for index, person in enumerate(boxes.people):
        first, last = frame_at(boxes.time_ms[[starts[index], starts[index + 1] - 1]] / 1000)
        own = frames[slice(*frames.searchsorted([first, last + 2]))]
        rows.append(np.column_stack([own, np.full(len(own), index), boxes.at(person, own)]))
    table = np.concatenate(rows)
    table = table[~np.isnan(table[:, 2])]
    table = table[table[:, 0].argsort(kind="stable")]
    earlier, stretch, frame_of_row = None, stretch_of(media), np.ascontiguousarray(table[:, 0])
    for timed in timed_pictures_at(media, map(int, np.unique(frame_of_row)), tone_map=False):
        if timed.picture is not earlier:  # slow video repeats its pictures
            earlier, shown = timed.picture, stretched(timed.picture, stretch)
            for row in table[slice(*frame_of_row.searchsorted([timed.frame, timed.frame + 1]))]:
                if face := Face.take(shown, row[2:] * stretch):
                    face = replace(face, patch=tone_mapped(face.patch, transfer_of(media)))
                    yield _Seen(boxes.people[int(row[1])], timed.frame, timed.time_s, face)


@torch.inference_mode()
def mouth_motion(before: Array, after: Array) -> Array:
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
        places = places + torch.einsum(
            "nk,kyxd->nyxd", (solver @ (fixed - warped).flatten(1)[..., None])[..., 0], fields
        )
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
