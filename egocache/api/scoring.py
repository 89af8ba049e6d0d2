"""Scoring runs, alone and in sweeps."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values, open, run_and_cache
from egocache.support.cluster import Cluster

if TYPE_CHECKING:
    from egocache.heads.scoring.evaluation import Evaluation
    from egocache.heads.scoring.submission import Submission
    from egocache.heads.training.sweep import Sweep


def evaluate(
    run: Location,
    *,
    split: str = "val",
    predictions: Location | None = None,
    robustness: bool = False,
    without: Sequence[str] = (),
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
) -> "Evaluation":
    """Score a run. Here and in `submit`, if no cache is named and `./cache` is absent, the run's own is used.

    Args:
        predictions: a CSV file for the id, label and score of the headline score's rows.
        robustness: also score against noise, with faces removed, by people in view, and by clip.
        without: optional inputs to withhold, by role.
    """
    from egocache.heads.scoring.evaluation import evaluate

    csv_path = Path(predictions) if predictions else None
    return evaluate(*run_and_cache(run, cache), split, device, skip_incomplete, csv_path, robustness, without)


def submit(run: Location, out: Location, *, cache: Location | None = None, device: str = "auto") -> "Submission":
    """Score Ego4D's test set and write the challenge's JSON file. Nothing is uploaded."""
    from egocache.heads.scoring.submission import write_submission

    return write_submission(*run_and_cache(run, cache), Path(out), device)


def sweep(
    file: Location,
    *,
    out: Location = "runs/sweeps",
    settings: Values | None = None,
    cache: Location | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    wait_s: float = 10,
) -> "Sweep":
    """Train and score every row of a sweep file with every seed. `settings` override the file's shared ones."""
    from egocache.heads.training.sweep import sweep

    cluster = Cluster.requested(workers, scheduler, wait_s)
    return sweep(Path(file), open(cache), Path(out), settings or {}, device, cluster)
