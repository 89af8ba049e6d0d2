"""A grid of heads, settings and seeds on one cache, ending in one table."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any

import pydantic
from pydantic import Field

from egocache.cache_schema.cache import Cache
from egocache.heads.head import HEADS
from egocache.heads.scoring.evaluation import has_val
from egocache.heads.scoring.metrics import accuracy, mean_average_precision
from egocache.heads.scoring.scored_split import Scored
from egocache.heads.training.train import set_up, train
from egocache.support.cluster import Cluster
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError, InputError
from egocache.support.files import write_atomically, write_csv
from egocache.support.hardware import choose_device
from egocache.support.registry import describe_error, is_file_reference, name_of
from egocache.support.settings import Settings, as_options, read_settings
from egocache.support.terminal import log, table

_MOST_RUNS = 10_000


class Published(Settings):
    map: float | None = None
    accuracy: float | None = None


class Row(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str = ""
    head: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    published: Published = Published()


class SweepFile(Settings):
    head: str = "egoadapt"
    settings: dict[str, Any] = Field(default_factory=dict)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    rows: list[Row] = Field([Row()], min_length=1)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    head: str
    settings: dict[str, Any]
    seed: int
    out: Path


@dataclass(frozen=True)
class Result:
    map: float | None = None
    accuracy: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Summary:
    """Val scores per utterance without unknown speakers: the mean and sample standard deviation over seeds."""

    name: str
    seeds: int
    map: float | None
    map_sd: float | None
    accuracy: float | None
    accuracy_sd: float | None
    published_map: float | None
    published_accuracy: float | None
    runs: list[str]

    def cells(self) -> list[str]:
        def text(mean: float | None, sd: float | None = None, digits: int = 1) -> str:
            return "" if mean is None else f"{mean:.{digits}f}" + ("" if sd is None else f" ± {sd:.1f}")

        measured = text(self.map, self.map_sd), text(self.accuracy, self.accuracy_sd)
        published = (text(value, digits=2) for value in (self.published_map, self.published_accuracy))
        return [self.name, str(self.seeds), *measured, *published]


HEADER = "Row", "Seeds", "Val mAP", "Accuracy", "Published mAP", "Published accuracy"


@dataclass(frozen=True)
class Sweep:
    out: str
    rows: list[Summary]
    failures: dict[str, str]  # run -> cause

    def describe(self) -> str:
        lines = [
            table(HEADER, (row.cells() for row in self.rows)),
            f"Mean ± standard deviation, per utterance of known speakers. Runs, CSV and Markdown are in {self.out}.",
            *(f"Failed: {run}: {cause}" for run, cause in self.failures.items()),
        ]
        return "\n".join(lines)


def sweep(
    file: Path, cache: Cache, out: Path, overrides: Mapping[str, object], device: str, cluster: Cluster | None
) -> Sweep:
    """Finished runs in `out` are kept and unfinished ones resume. One run's failure does not stop the others."""
    plan = SweepFile.parse(read_settings(file), str(file))
    if not cluster:
        choose_device(device)
    if not has_val(cache):
        raise InputError(f"A sweep reports val scores, and {cache.store.root} has no labelled val split.")
    rows = [(row, _trials(row, plan.seeds, cache, out)) for row in _expand(plan, file, overrides)]
    trials = list({trial.out: trial for _, own in rows for trial in own}.values())
    work = partial(_run, cache.store.root if cluster else cache)
    finished = cluster.map(work, trials, device) if cluster else ((trial, work(trial, device)) for trial in trials)
    results: dict[Path, Result] = {}
    for trial, result in finished:
        results[trial.out] = result or Result(error="every worker that tried it died")
        log.info("Finished %d of %d runs", len(results), len(trials))

    summaries = [_summarise(row, {trial.out: results[trial.out] for trial in own}) for row, own in rows]
    if any(summary.seeds for summary in summaries):  # or an earlier table would be lost for nothing
        _write_tables(out / file.stem, summaries)
    return Sweep(str(out), summaries, {str(run): result.error for run, result in results.items() if result.error})


def _expand(plan: SweepFile, file: Path, overrides: Mapping[str, object]) -> list[Row]:
    """Each row at each point of the grid. Later wins: the file's settings, `overrides`, the row, the grid."""
    if len(plan.rows) * len(plan.seeds) * math.prod(map(len, plan.grid.values())) > _MOST_RUNS:
        raise InputError(f"{file} asks for over {_MOST_RUNS:,} runs. Make its grid smaller.")
    rows = []
    for row, values in itertools.product(plan.rows, itertools.product(*plan.grid.values())):
        point = dict(zip(plan.grid, values, strict=True))
        head = row.head or plan.head
        name = " ".join([row.name or head, *as_options(point if row.name else row.settings | point)[1::2]])
        head = str((file.parent / head).absolute()) if is_file_reference(head) else head
        settings = {**plan.settings, **overrides, **row.settings, **point}
        rows.append(Row(name=name, head=head, settings=settings, published=row.published))
    return rows


def _trials(row: Row, seeds: list[int], cache: Cache, out: Path) -> list[Trial]:
    """Checked before anything trains. Rows that come to the same thing share their runs."""
    assert row.head
    roles = HEADS.find(row.head).Settings.parse(row.settings, f"row '{row.name}'").roles()
    recipes = set_up(row.head, cache, row.settings, seeds[0], skip_incomplete=False).recipes
    # Pinned, so that an extraction during the sweep cannot change its inputs.
    pinned = row.settings | {role: recipes[role].name if role in recipes else None for role in roles}
    config = set_up(row.head, cache, pinned, seeds[0], skip_incomplete=False).config
    key = digest_json([config.head, config.code, config.settings, config.data])[:8]
    folder = out.absolute()
    return [
        Trial(row.head, pinned, seed, folder / f"{name_of(row.head)}-{key}-seed{seed}") for seed in sorted(set(seeds))
    ]


def _run(cache: Cache | Path, trial: Trial, device: str) -> Result:
    cache = Cache(cache) if isinstance(cache, Path) else cache
    try:
        run = train(trial.head, cache, trial.out, trial.settings, trial.seed, device, skip_incomplete=False)
        labels, scores = Scored.of(run, cache, "val", device, labelled=True, skip_incomplete=False).headline
    except Exception as error:  # a user's head may raise anything
        log.debug("%s failed", trial.out, exc_info=True)
        return Result(error=str(error) if isinstance(error, EgocacheError) else describe_error(error))
    return Result(mean_average_precision(labels, scores), accuracy(labels, scores))


def _summarise(row: Row, results: dict[Path, Result]) -> Summary:
    def spread(values: list[float | None]) -> tuple[float | None, float | None]:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None, stdev(known) if len(known) > 1 else None

    done = [result for result in results.values() if not result.error]
    scores = *spread([result.map for result in done]), *spread([result.accuracy for result in done])
    return Summary(row.name, len(done), *scores, row.published.map, row.published.accuracy, list(map(str, results)))


def _write_tables(stem: Path, summaries: list[Summary]) -> None:
    columns = [field.name for field in fields(Summary) if field.name != "runs"]
    write_csv(Path(f"{stem}.csv"), columns, [[getattr(summary, name) for name in columns] for summary in summaries])
    cells = [[re.sub(r"[\\|<>*_`\[\]]", r"\\\g<0>", " ".join(cell.split())) for cell in s.cells()] for s in summaries]
    lines = [f"| {' | '.join(row)} |\n" for row in (HEADER, ["---"] * len(HEADER), *cells)]
    write_atomically(Path(f"{stem}.md"), "".join(lines).encode())
