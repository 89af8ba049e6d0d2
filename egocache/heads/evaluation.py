"""Scores a run. Published numbers differ in what a row is, so every score here says which unit it uses."""

import csv
import io
import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import numpy.typing as npt
import torch

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.dataset import Example, UtteranceDataset, select
from egocache.heads.metrics import accuracy, mean_average_precision
from egocache.heads.run import Run
from egocache.support.errors import InputError
from egocache.support.files import write_atomically
from egocache.support.hardware import choose_device
from egocache.support.settings import command

Unit = Literal["utterance", "frame", "face frame"]


@dataclass(frozen=True)
class Score:
    unit: Unit
    unknown_speakers: bool  # whether speaker "-1" is kept
    rows: int
    map: float | None  # None unless both labels occur
    accuracy: float


@dataclass(frozen=True)
class Evaluation:
    """`map` and `accuracy` are in percent, per utterance, and without unknown speakers."""

    run: str
    cache: str
    split: str
    map: float | None
    accuracy: float
    utterances: int
    coverage: float  # the share of the split's utterances that were scored
    skipped_clips: list[str]
    scores: list[Score]


def has_val(cache: Cache) -> bool:
    try:
        return bool(select(cache, "val", labelled=True, unknown_speakers=False))
    except InputError:
        return False


def evaluate(
    run: Run,
    cache: Cache,
    split: str,
    device: str,
    skip_incomplete: bool,
    predictions: str | os.PathLike[str] | None = None,
) -> Evaluation:
    scorer = run.load().to(choose_device(device))
    known_count = len(select(cache, split, labelled=True, unknown_speakers=False))
    examples = select(cache, split, labelled=True, unknown_speakers=True)
    mend = command("extract", "--for", run.path, "--cache", cache.store.root)
    data = UtteranceDataset(cache, run.recipes, examples, skip_incomplete, mend)
    if split != "train":
        run.seen.refuse_overlap(map(cache.clip, data.clips), split)

    logits = scorer.logits(data)
    utterance_scores = scorer.probabilities(logits.utterances)
    frame_scores = scorer.probabilities(torch.cat(logits.frames))
    labels = np.array([example.label for example in data.examples])
    is_known = np.array([example.span.speaker != UNKNOWN_SPEAKER for example in data.examples])
    owner = np.repeat(np.arange(len(data)), [len(frames) for frames in logits.frames])
    has_face = _has_face(cache, data.examples)
    units: dict[Unit, tuple[npt.NDArray[np.intp], npt.NDArray[np.float64]]] = {
        "utterance": (np.arange(len(data)), utterance_scores),
        "frame": (owner, frame_scores),
        "face frame": (owner[has_face], frame_scores[has_face]),
    }
    scores = []
    for unit, (rows, values) in units.items():
        for keep_unknown in False, True:
            kept = is_known[rows] | keep_unknown
            if kept.any():
                pair = labels[rows[kept]], values[kept]
                scores.append(
                    Score(unit, keep_unknown, int(kept.sum()), mean_average_precision(*pair), accuracy(*pair))
                )
    if predictions:
        headline = [
            (e, score) for e, score, known in zip(data.examples, utterance_scores, is_known, strict=True) if known
        ]
        _write_predictions(Path(predictions), headline)
    return Evaluation(
        run=str(run.path),
        cache=str(cache.store.root),
        split=split,
        map=scores[0].map,
        accuracy=scores[0].accuracy,
        utterances=scores[0].rows,
        coverage=int(is_known.sum()) / known_count,
        skipped_clips=data.skipped_clips,
        scores=scores,
    )


def _has_face(cache: Cache, examples: list[Example]) -> npt.NDArray[np.bool_]:
    """For every frame of every example. It comes from the boxes, so all heads are scored on the same rows."""
    masks = []
    for clip, spoken in groupby(examples, key=lambda example: example.clip):
        boxes = read_boxes(cache.store, cache.clip(clip).annotations["faces"])
        masks += [~np.isnan(boxes.at(e.span.speaker, np.array(e.frames))[:, 0]) for e in spoken]
    return np.concatenate(masks)


def _write_predictions(path: Path, rows: list[tuple[Example, float]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["id", "label", "score"])
    for example, score in rows:
        is_formula = example.id.startswith(("=", "+", "-", "@"))  # an apostrophe keeps it text in a spreadsheet
        writer.writerow(["'" * is_formula + example.id, example.label, float(score)])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.getvalue().encode())
