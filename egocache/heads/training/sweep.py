"""A grid of heads, settings and seeds on one cache, ending in one table."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from egocache.cache_schema.cache import Cache
from egocache.heads.head import HEADS
from egocache.heads.scoring.comparison import FORMATS, ComparedModel, Comparison, with_scores
from egocache.heads.scoring.evaluation import has_val
from egocache.heads.scoring.models import OUT_OF_FOLD, score_split
from egocache.heads.scoring.scored_split import Rows, Unit
from egocache.heads.training.setup import set_up
from egocache.heads.training.train import train
from egocache.support.cluster import Cluster
from egocache.support.digests import digest_json
from egocache.support.errors import EgocacheError, InputError
from egocache.support.hardware import choose_device
from egocache.support.outputs import Output
from egocache.support.registry import describe_error, is_file_reference, name_of
from egocache.support.settings import Settings, as_options, read_settings, suggest
from egocache.support.terminal import log

_MOST_RUNS = 10_000


class SweepRow(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str = ""
    head: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    published: dict[Literal["map", "accuracy"], float | None] = Field(default_factory=dict)


class SweepFile(Settings):
    head: str = "egoadapt"
    settings: dict[str, Any] = Field(default_factory=dict)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    rows: list[SweepRow] = Field([SweepRow()], min_length=1)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    folds: int = Field(0, ge=0, description="Score by cross-validation within train, in place of val")
    unit: Unit = "utterance"
    unknown_speakers: bool = Field(False, description='Also score speaker "-1"')

    @property
    def split(self) -> str:
        return OUT_OF_FOLD if self.folds else "val"

    @pydantic.model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.folds == 1:
            raise ValueError("cross-validation needs at least 2 folds")
        if self.folds and self.unit == "frame":
            raise ValueError("folds keep one score for each utterance, so choose another unit than frame")
        return self


@dataclass(frozen=True)
class Trial:
    head: str
    settings: dict[str, Any]
    seed: int
    out: Path


@dataclass(frozen=True, kw_only=True)
class Sweep(Comparison):
    out: str
    failures: dict[str, str]  # run -> cause

    def describe(self) -> str:
        failures = (f"Failed: {run}: {cause}" for run, cause in self.failures.items())
        return "\n".join([super().describe(), f"The runs and tables are in {self.out}.", *failures])


def sweep(
    file: Path, cache: Cache, out: Path, overrides: Mapping[str, object], device: str, cluster: Cluster | None
) -> Sweep:
    """Finished runs in `out` are kept and unfinished ones resume. One run's failure does not stop the others."""
    plan = SweepFile.parse(read_settings(file), str(file))
    tables = {suffix: Output(out / f"{file.stem}{suffix}", f"results of {file.resolve()}") for suffix in FORMATS}
    if not cluster:
        choose_device(device)
    if not (plan.folds or has_val(cache)):
        raise InputError(f"{cache.store.root} has no labelled val split. Add one, or put `folds: 5` in {file}.")
    planned = [_plan(row, plan, cache, out) for row in expand(plan, file, overrides)]
    models, own_trials, stand_ins = zip(*planned, strict=True)
    queue = list({trial.out: trial for own in own_trials for trial in own}.values())
    work = partial(_run, cache.store.root if cluster else cache, plan)
    finished = cluster.map(work, queue, device) if cluster else ((trial, work(trial, device)) for trial in queue)
    scored, failures, remarks = {}, {}, list(itertools.chain(*stand_ins))
    for number, (trial, outcome) in enumerate(finished, start=1):
        if isinstance(outcome, tuple):
            scored[str(trial.out)], own_remarks = outcome
            remarks += own_remarks
        else:
            failures[str(trial.out)] = outcome or "every worker that tried it died"
        log.info("Finished %d of %d runs", number, len(queue))

    groups: list[int] = next((rows.groups.tolist() for rows in scored.values()), [])
    result = Sweep(
        cache=str(cache.store.root),
        split=plan.split,
        unit=plan.unit,
        unknown_speakers=plan.unknown_speakers,
        shared_rows=len(groups),
        groups=len(set(groups)),
        rows=with_scores(models, [[scored[run] for run in model.runs if run in scored] for model in models]),
        remarks=list(dict.fromkeys(remarks)),
        out=str(out),
        failures=failures,
    )
    if result.shared_rows:  # if every run failed, an earlier table is worth more than an empty one
        for suffix, output in tables.items():
            output.write(FORMATS[suffix](result))
    return result


def expand(plan: SweepFile, file: Path, overrides: Mapping[str, object]) -> list[SweepRow]:
    """Each row at each point of the grid. Later wins: the file's settings, `overrides`, the row, the grid.

    The first two are shared, and each head takes those that it has.
    """
    if len(plan.rows) * len(plan.seeds) * math.prod(map(len, plan.grid.values())) > _MOST_RUNS:
        raise InputError(f"{file} asks for over {_MOST_RUNS:,} runs. Make its grid smaller.")
    names = {row.head or plan.head for row in plan.rows}
    heads = {name: str((file.parent / name).absolute()) if is_file_reference(name) else name for name in names}
    own_keys = {head: HEADS.find(reference).Settings.model_fields.keys() for head, reference in heads.items()}
    shared, known = {**plan.settings, **overrides}, set[str]().union(*own_keys.values())
    if unknown := [key for key in shared if key not in known]:
        raise InputError(f"No head of {file} has the setting '{unknown[0]}'. {suggest(unknown[0], known)}")
    rows = []
    for row, values in itertools.product(plan.rows, itertools.product(*plan.grid.values())):
        point = dict(zip(plan.grid, values, strict=True))
        head = row.head or plan.head
        name = " ".join([row.name or head, *as_options(point if row.name else row.settings | point)[1::2]])
        settings = {key: value for key, value in shared.items() if key in own_keys[head]} | row.settings | point
        rows.append(SweepRow(name=name, head=heads[head], settings=settings, published=row.published))
    return rows


def _plan(row: SweepRow, plan: SweepFile, cache: Cache, out: Path) -> tuple[ComparedModel, list[Trial], list[str]]:
    """A row of the table without its scores, its runs, and a remark on each input that is a stand-in.

    The runs are checked before anything trains. Rows that come to the same thing share their runs.
    """
    assert row.head
    roles = HEADS.find(row.head).Settings.parse(row.settings, f"row '{row.name}'").roles()
    first = set_up(row.head, cache, row.settings, plan.seeds[0], skip_incomplete=False)
    inputs = {role: recipe.name for role, recipe in first.recipes.items()}
    # Pinned, so that an extraction during the sweep cannot change its inputs.
    pinned = row.settings | {role: inputs.get(role) for role in roles}
    config = set_up(row.head, cache, pinned, plan.seeds[0], skip_incomplete=False).config
    name = f"{name_of(row.head)}-{digest_json([config.head, config.code, config.settings, config.data])[:8]}"
    if plan.folds:
        name += f"-folds{plan.folds}"
    trials = [Trial(row.head, pinned, seed, out.absolute() / f"{name}-seed{seed}") for seed in sorted(set(plan.seeds))]
    model = ComparedModel(
        name=row.name,
        inputs=inputs,
        runs=[str(trial.out) for trial in trials],
        published_map=row.published.get("map"),
        published_accuracy=row.published.get("accuracy"),
    )
    return model, trials, list(first.config.stand_ins.values())


def _run(cache: Cache | Path, plan: SweepFile, trial: Trial, device: str) -> tuple[Rows, list[str]] | str:
    """The run's scores with any remarks on them, or else the cause of its failure."""
    cache = Cache(cache) if isinstance(cache, Path) else cache
    try:
        run = train(trial.head, cache, trial.out, trial.settings, trial.seed, device, False, plan.folds)
        scored = score_split([run], cache, plan.split, device)
    except Exception as error:  # a user's head may raise anything
        log.debug("%s failed", trial.out, exc_info=True)
        return str(error) if isinstance(error, EgocacheError) else describe_error(error)
    rows = scored.rows(plan.unit, plan.unknown_speakers)
    if not len(rows.labels):
        return f"split '{plan.split}' has no {plan.unit} to score. Choose another `unit`"
    return rows, scored.remarks
