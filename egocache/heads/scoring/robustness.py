"""How a score holds up: under noise, with faces removed, by clip, and by the number of people in view.

Every figure is per utterance and without unknown speakers, like the headline score.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import numpy.typing as npt
import torch

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads.head import dataset_for
from egocache.heads.inputs import EVALUATION_NOISE, follower_command, is_follower
from egocache.heads.scoring.metrics import accuracy, mean_average_precision
from egocache.heads.scoring.scored_split import Scored, in_view
from egocache.support.digests import digest_json
from egocache.support.terminal import log

_CLEAN_STAGE = "whisper"
_DRAWN_FRAMES = 1 << 12  # the draws repeat after this many
_SHARES_REMOVED = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Point:
    at: float | str
    utterances: int
    map: float | None
    accuracy: float


@dataclass(frozen=True)
class Robustness:
    snr_db: list[Point]  # Fig. 8 of EgoAdapt; empty without noisy features
    faces_removed: list[Point]  # by the share of frames; empty for a head that sees no faces
    people: list[Point]  # whose faces are in view during the utterance
    clips: list[Point]  # Fig. 7


def measure_robustness(scored: Scored, split: str) -> Robustness:
    people = [sum(bool(in_view(boxes, p, e).any()) for p in boxes.people) for e, boxes in scored.with_boxes()]
    return Robustness(
        snr_db=_against_noise(scored, split),
        faces_removed=_against_missing_faces(scored),
        people=_grouped(scored, people),
        clips=_grouped(scored, [example.clip for example in scored.data.examples]),
    )


def _point(at: float | str, labels: npt.ArrayLike, scores: npt.NDArray[np.float64]) -> Point:
    return Point(at, len(scores), mean_average_precision(labels, scores), accuracy(labels, scores))


def _grouped(scored: Scored, keys: Sequence[int] | Sequence[str]) -> list[Point]:
    labels, scores, group = (
        np.asarray(each)[scored.is_known] for each in (scored.labels, scored.utterance_scores, keys)
    )
    return [_point(key, labels[group == key], scores[group == key]) for key in np.unique(group).tolist()]


def _rescored(scored: Scored, at: float, data: UtteranceDataset, edits: list[Callable[[Batch], Batch]]) -> Point:
    """The mean over the edits."""
    scorer, labels = scored.scorer, scored.labels[scored.is_known]
    points = [
        _point(at, labels, scorer.probabilities(scorer.logits(data, e).utterances)[scored.is_known]) for e in edits
    ]
    maps = [point.map for point in points if point.map is not None]
    return Point(at, len(labels), fmean(maps) if maps else None, fmean(point.accuracy for point in points))


def _against_noise(scored: Scored, split: str) -> list[Point]:
    cache, recipes = scored.data.cache, scored.data.recipes
    role = next((role for role, recipe in recipes.items() if recipe.stage == _CLEAN_STAGE), None)
    if role is None:
        return []
    noisy = cache.recipe(EVALUATION_NOISE) if EVALUATION_NOISE in cache.current else None
    is_match = noisy is not None and is_follower(noisy, recipes[role])
    if noisy is None or not is_match or cache.gaps(noisy, scored.data.clips):
        stage, leaders = (
            (noisy.name, {}) if noisy and is_match else (EVALUATION_NOISE, {EVALUATION_NOISE: recipes[role]})
        )
        mend = follower_command(cache, [stage], leaders, "--split", split)
        log.warning("For scores against SNR, first run: %s", mend)
        return []
    data = dataset_for(scored.scorer.head.settings, cache, {**recipes, role: noisy}, scored.data.examples)
    draws = noisy.settings["variants"]

    def with_variant(variant: int, batch: Batch) -> Batch:
        return batch.replacing(role, replace(batch[role], values=batch[role].values[:, :, variant]))

    return [
        _rescored(scored, snr_db, data, [partial(with_variant, index * draws + draw) for draw in range(draws)])
        for index, snr_db in enumerate(noisy.settings["snr_db"])
    ]


def _against_missing_faces(scored: Scored) -> list[Point]:
    roles = [role for role, recipe in scored.data.recipes.items() if recipe.tracks == "person"]
    shares = _SHARES_REMOVED if roles else ()
    return [_rescored(scored, share, scored.data, [partial(remove_faces, roles, share)]) for share in shares]


def remove_faces(roles: Sequence[str], share: float, batch: Batch) -> Batch:
    """Masks random frames: the same ones in every role and for every head, and more of them as `share` grows."""
    rngs = (np.random.default_rng(int(digest_json(name), 16)) for name in batch.ids)
    is_kept = torch.from_numpy(np.stack([rng.random(_DRAWN_FRAMES) for rng in rngs]) >= share)
    for role in roles:
        frame = batch[role].frame
        kept = is_kept.to(frame.device).gather(1, frame.flatten(1) % _DRAWN_FRAMES).view_as(frame)
        batch = batch.replacing(role, batch[role].masked(kept))
    return batch
