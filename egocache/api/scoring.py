"""Scoring runs and files of scores: alone, side by side, in sweeps and in the HTML report."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values, open, runs_and_cache
from egocache.cache_schema.cache import Cache
from egocache.support.cluster import Cluster
from egocache.support.errors import InputError
from egocache.support.outputs import Output

if TYPE_CHECKING:
    from egocache.heads.scoring.comparison import Comparison
    from egocache.heads.scoring.evaluation import Evaluation, Submission
    from egocache.heads.scoring.models import Model, StoredScores
    from egocache.heads.training.sweep import Sweep
    from egocache.reporting import Report


def evaluate(
    run: Location | Sequence[Location],
    *,
    split: str = "val",
    predictions: Location | None = None,
    robustness: bool = False,
    without: Sequence[str] = (),
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
    trust_code: bool = False,
) -> "Evaluation":
    """Score a run, or anyone's scores, with Ego4D's mAP and accuracy.

    Args:
        run: a run's folder, or a CSV file with the columns `id` and `score`. Several are scored as one ensemble.
        split: a split of the cache, or "folds" for the out-of-fold scores of a run that was cross-validated.
        predictions: a CSV file for the id, label and score of the headline score's rows.
        robustness: also score against noise, with faces removed, by people in view, and by clip.
        without: optional inputs to withhold, by role.
        cache: by default, the one that the run was trained on.
        skip_incomplete: leave out clips that lack their features, and utterances that a file lacks.
        trust_code: run the head and stage files that are stored in someone else's run.
    """
    from egocache.heads.scoring.evaluation import evaluate

    output = Output(predictions, "scores", "--predictions") if predictions else None
    return evaluate(*_open_models(run, cache, trust_code), split, device, skip_incomplete, output, robustness, without)


def submit(
    run: Location | Sequence[Location],
    out: Location,
    *,
    cache: Location | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> "Submission":
    """Score Ego4D's test set and write the challenge's JSON file. Nothing is uploaded. `run` is as in `evaluate`."""
    from egocache.heads.scoring.evaluation import write_submission

    output = Output(out, "a submission", "--submission")
    return write_submission(*_open_models(run, cache, trust_code), output, device)


def compare(
    *runs: Location,
    split: str | None = None,
    names: Sequence[str] = (),
    out: Location | None = None,
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
    trust_code: bool = False,
) -> "Comparison":
    """Give each model's paired gain over the first, with a 95% interval, on the utterances that all of them scored.

    Args:
        runs: folders of runs, or CSV files with the columns `id` and `score`. Runs that differ only in their
            seeds make one row.
        split: by default "folds", the out-of-fold scores, if every run was cross-validated, and otherwise "val".
        names: what to call the rows, in place of their paths.
        out: a file for the table, ending in .tex, .md or .csv.
    """
    from egocache.heads.scoring.comparison import FORMATS, compare, score_alike

    if len(runs) < 2:
        raise InputError("Name two or more runs or files of scores to compare. To score one, use evaluate.")
    output = Output(out, "a comparison") if out else None
    if output and output.path.suffix.lower() not in FORMATS:
        raise InputError(f"--out {out}: end the name in one of {', '.join(FORMATS)}, which chooses the format.")
    models, opened = _open_models(runs, cache, trust_code)
    split = split or ("folds" if all(getattr(model, "fold_count", 0) for model in models) else "val")
    comparison = compare(models, score_alike(models, opened, split, device, skip_incomplete), split, names)
    if output:
        output.write(FORMATS[output.path.suffix.lower()](comparison))
    return comparison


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
    return sweep(Path(file).expanduser(), open(cache), Path(out).expanduser(), settings or {}, device, cluster)


def report(
    *runs: Location,
    out: Location = "report.html",
    faces: bool = True,
    split: str = "val",
    skip_incomplete: bool = False,
    cache: Location | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> "Report":
    """Write one offline HTML file on a cache and, side by side, any runs. It shows faces unless told not to."""
    from egocache.reporting import write_report

    output = Output(out, "a report")
    opened_runs, opened = runs_and_cache(runs, cache, trust_code)
    return write_report(opened, opened_runs, output, faces, split, device, skip_incomplete)


def _open_models(
    locations: Location | Sequence[Location], cache: Location | None, trust_code: bool
) -> tuple[list["Model"], Cache]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations
    paths = [Path(each).expanduser() for each in several]
    if not paths:
        raise InputError("Name a run, or a file of scores.")
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} is not a run or a file of scores: it does not exist.")
    folders = [path for path in paths if path.is_dir()]
    runs, opened = runs_and_cache(folders, cache, trust_code)
    by_path = dict(zip(folders, runs, strict=True))
    return [by_path.get(path) or _read_scores(path) for path in paths], opened


def _read_scores(path: Path) -> "StoredScores":
    from egocache.heads.scoring.models import StoredScores
    from egocache.pipeline.sources.spreadsheet import Columns, read_sheet

    sheet = read_sheet(path, Columns(("id", "score"), {}, numeric=("score",)), Counter())
    sheet.reject(sheet.rows["id"] == "", lambda _: "the id is empty. Fill it in, or remove the row.")
    sheet.reject(
        ~sheet.rows["score"].between(0, 1),
        lambda row: f"{row['id']} has the score {row['score']:g}. Give probabilities, from 0 to 1, and not logits.",
    )
    sheet.merge_repeats(["id"], "id")
    return StoredScores(path, dict(zip(sheet.rows["id"], sheet.rows["score"].tolist(), strict=True)), inputs={})
