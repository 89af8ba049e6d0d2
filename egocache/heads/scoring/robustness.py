"""How the score per utterance holds up: under noise, with faces removed, by clip, and by the people in view."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import numpy.typing as npt
import torch

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads.batching import in_memory_if_small
from egocache.heads.head import dataset_for
from egocache.heads.inputs import follower_command
from egocache.heads.scoring.metrics import accuracy, mean_average_precision
from egocache.heads.scoring.models import AppliedRun
from egocache.heads.scoring.scored_split import ScoredSplit, in_view
from egocache.support.arrays import Floats
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.terminal import percent, table

_DRAWN_FRAMES = 1 << 12  # the draws repeat after this many
_SHARES_REMOVED = (0.25, 0.5, 0.75, 1.0)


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
    people: list[Point]  # whose faces are in view during the utterance; empty for data with no face boxes
    clips: list[Point]  # Fig. 7
    remarks: list[str]

    def describe(self) -> str:
        lines = []
        titles = "SNR (dB)", "Share of faces removed", "People", "Clip"
        for title, points in zip(titles, (self.snr_db, self.faces_removed, self.people, self.clips), strict=True):
            if points:
                cells = [(p.at, f"{p.utterances:,}", percent(p.map), percent(p.accuracy)) for p in points]
                lines += ["", table((title, "Utterances", "mAP", "Accuracy"), cells)]
        return "\n".join([*lines, *self.remarks])


def measure_robustness(scored: ScoredSplit, split: str) -> Robustness:
    if not isinstance(scored, AppliedRun):
        raise InputError("--robustness applies one run again. It takes no file, ensemble or out-of-fold scores.")
    data = scored.data.subset(scored.examples)
    snr_db, remarks = _against_noise(scored, data, split)
    people = [
        sum(bool(in_view(boxes, person, example.frames).any()) for person in boxes.people_near(example.frames))
        for example, boxes in scored.with_boxes()
    ]
    return Robustness(
        snr_db=snr_db,
        faces_removed=_against_missing_faces(scored, data),
        people=_grouped(scored, people) if any(people) else [],
        clips=_grouped(scored, [example.clip for example in scored.examples]),
        remarks=remarks,
    )


def _point(at: float | str, labels: npt.ArrayLike, scores: Floats) -> Point:
    return Point(at, len(scores), mean_average_precision(labels, scores), accuracy(labels, scores))


def _grouped(scored: AppliedRun, keys: Sequence[int | str]) -> list[Point]:
    labels, scores, rows_by_key = scored.labels, scored.utterance_scores, defaultdict(list)
    for row, key in enumerate(keys):
        rows_by_key[key].append(row)
    return [_point(key, labels[rows], scores[rows]) for key, rows in sorted(rows_by_key.items())]


def _against_noise(scored: AppliedRun, data: UtteranceDataset, split: str) -> tuple[list[Point], list[str]]:
    """The curve or, if the noisy features are lacking, a remark on how to get them."""
    cache, recipes = scored.cache, data.recipes
    stages = [(role, stage) for role, recipe in recipes.items() if (stage := recipe.traits.evaluation_noise)]
    if not stages:
        return [], []
    role, stage = stages[0]
    noisy = cache.recipe(stage) if stage in cache.current else None
    if noisy is None or not noisy.has_backbone_of(recipes[role]):
        extract = follower_command(cache, [stage], {stage: recipes[role]}, "--split", split)
        return [], [f"For scores against SNR, first run: {extract}"]
    if cache.gaps(noisy, data.clips):
        return [], [f"For scores against SNR, first run: {cache.extract_command([noisy.name], '--split', split)}"]

    def with_variant(variant: int, batch: Batch) -> Batch:
        return batch.replacing(role, replace(batch[role], values=batch[role].values[:, :, variant]))

    scorer, draws = scored.scorer, noisy.columns["values"].shape[0] // len(noisy.traits.snr_db)
    heard = dataset_for(scorer.head.settings, cache, {**recipes, role: noisy}, data.examples)
    loaded, curve = in_memory_if_small(heard, scorer.slope.device), []
    for index, snr_db in enumerate(noisy.traits.snr_db):
        logits = (scorer.logits(loaded, partial(with_variant, index * draws + draw)) for draw in range(draws))
        points = [_point(snr_db, scored.labels, scorer.probabilities(each.utterances)) for each in logits]
        maps = [point.map for point in points if point.map is not None]
        curve.append(Point(snr_db, len(data), fmean(maps) if maps else None, fmean(p.accuracy for p in points)))
    return curve, []


def _against_missing_faces(scored: AppliedRun, data: UtteranceDataset) -> list[Point]:
    clips = [scored.cache.clip(clip) for clip in data.clips]
    roles = [role for role, r in data.recipes.items() if r.tracks == "person" and "faces" in r.inputs(clips[0].facets)]
    if not (roles and any(clip.media and clip.annotations["faces"] for clip in clips)):
        return []
    scorer, curve = scored.scorer, [_point(0.0, scored.labels, scored.utterance_scores)]
    loaded = in_memory_if_small(data, scorer.slope.device)
    for share in _SHARES_REMOVED:
        logits = scorer.logits(loaded, partial(remove_faces, roles, share))
        curve.append(_point(share, scored.labels, scorer.probabilities(logits.utterances)))
    return curve


def remove_faces(roles: Sequence[str], share: float, batch: Batch) -> Batch:
    """Masks random frames: the same ones in every role and for every head, and more of them as `share` grows."""
    rngs = (np.random.default_rng(int(digest_json(name), 16)) for name in batch.ids)
    is_kept = torch.from_numpy(np.stack([rng.random(_DRAWN_FRAMES) for rng in rngs]) >= share)
    for role in roles:
        frame = batch[role].frame
        kept = is_kept.to(frame.device).gather(1, frame.flatten(1) % _DRAWN_FRAMES).view_as(frame)
        batch = batch.replacing(role, batch[role].masked(kept))
    return batch
