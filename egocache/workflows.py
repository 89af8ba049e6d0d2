"""The Python API: one function per command. Each imports what it needs, so that none waits for the others."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.cache_schema import garbage, integrity
from egocache.cache_schema import status as reporting
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.support.cluster import Cluster
from egocache.support.errors import InputError
from egocache.support.terminal import log

if TYPE_CHECKING:
    from egocache.heads.evaluation import Evaluation
    from egocache.heads.run import Run
    from egocache.heads.submission import Submission
    from egocache.heads.sweep import Sweep
    from egocache.pipeline.estimate import Estimate
    from egocache.pipeline.extract import ExtractReport
    from egocache.pipeline.ingest import IngestReport

Location = str | os.PathLike[str]
Values = Mapping[str, object]


def _cache_path(cache: Location | None) -> Path:
    return Path(cache or os.environ.get("EGOCACHE_CACHE") or "cache")


def open(cache: Location | None = None) -> Cache:
    """Open a cache for reading. Here and below, the default is `$EGOCACHE_CACHE`, else `./cache`."""
    return Cache(_cache_path(cache))


def ingest(*paths: Location, cache: Location | None = None, replace: bool = False) -> "IngestReport":
    """Register Ego4D downloads or folders of tables. On any error the catalog stays as it was.

    With `replace`, a clip may take the place of a different one with the same id from another dataset.
    """
    from egocache.pipeline.ingest import ingest

    return ingest(Store(_cache_path(cache)), [Path(path) for path in paths], replace)


def extract(
    path: Location | None = None,
    *,
    stages: Sequence[str] = (),
    needed_by: Location | None = None,
    settings: Values | None = None,
    float32: bool = False,
    splits: Sequence[str] = (),
    cache: Location | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    wait_s: float = 10,
) -> "ExtractReport":
    """Compute what is missing, upstream stages included, after ingesting `path` if it is given.

    Args:
        stages: names, `name@key` for recipes that the cache has, or paths of Python files.
        needed_by: a head, for its inputs, or a run's folder, for the very recipes that it was trained on.
        settings: `STAGE.KEY` for stages, and plain keys for the head.
        float32: no mixed precision, in any stage.
        splits: only these splits' clips.
        workers: start a local Dask cluster of this many processes.
        scheduler: join a Dask cluster, waiting up to `wait_s` for its first worker.
    """
    from egocache.pipeline.extract import extract

    cluster = Cluster.requested(workers, scheduler, wait_s)
    store = Store(_cache_path(cache))
    if path:
        log.info("%s", ingest(path, cache=store.root).describe())
    store.state()
    return extract(store, _recipes(store, stages, needed_by, settings or {}, float32), splits, device, cluster)


def dry_run(
    path: Location | None = None,
    *,
    stages: Sequence[str] = (),
    needed_by: Location | None = None,
    settings: Values | None = None,
    float32: bool = False,
    splits: Sequence[str] = (),
    cache: Location | None = None,
    device: str = "auto",
) -> "Estimate":
    """What `extract` would compute, and its time and disk. The cache is left as it is."""
    from egocache.cache_schema.recipe import in_order
    from egocache.pipeline.estimate import estimate
    from egocache.pipeline.ingest import refresh
    from egocache.pipeline.plan import Plan
    from egocache.pipeline.scratch import scratch_copy

    store = Store(_cache_path(cache))
    with scratch_copy(store) as scratch:
        if path:
            ingest(path, cache=scratch.root)
        catalog = Catalog.read(scratch, scratch.state().catalog)
        catalog.clips |= {clip.id: clip for clip in refresh(list(catalog.clips.values()))}
        recipes = in_order(_recipes(store, stages, needed_by, settings or {}, float32))
        return estimate(Plan.make(store, catalog, recipes, splits), scratch, device)


def _recipes(
    store: Store, stages: Sequence[str], needed_by: Location | None, settings: Values, float32: bool
) -> list[Recipe]:
    from egocache.pipeline.graph import resolve

    names = [stages] if isinstance(stages, str) else list(stages)
    recipes: list[Recipe] = []
    if needed_by and (Path(needed_by) / "config.json").exists():
        from egocache.heads.run import Run

        recipes += Run(needed_by).scoring_recipes.values()
    elif needed_by:
        from egocache.heads.head import HEADS

        for_head = {key: value for key, value in settings.items() if "." not in key}
        settings = {key: value for key, value in settings.items() if "." in key}
        names += HEADS.find(str(needed_by)).Settings.parse(for_head, f"head '{needed_by}'").inputs().values()
    if not (names or recipes):
        raise InputError("Say what to extract: --stage NAME (such as whisper), or --for HEAD (such as egoadapt).")
    pinned = [name for name in names if "@" in name and not name.endswith(".py")]
    recipes += [Cache(store.root).recipe(name) for name in pinned]
    return recipes + resolve([name for name in names if name not in pinned], settings, float32)


@dataclass(frozen=True)
class Trained:
    run: str
    val: "Evaluation | None"  # None if the cache has no labelled val split


def train_head(
    head: str,
    *,
    out: Location | None = None,
    settings: Values | None = None,
    seed: int = 0,
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
) -> Trained:
    """Train on the train split, resuming if `out` holds this run, and then score on val."""
    from egocache.heads.evaluation import evaluate, has_val
    from egocache.heads.training import train

    opened = open(cache)
    run = train(head, opened, out, settings or {}, seed, device, skip_incomplete)
    return Trained(str(run.path), evaluate(run, opened, "val", device, skip_incomplete) if has_val(opened) else None)


def evaluate(
    run: Location,
    *,
    split: str = "val",
    predictions: Location | None = None,
    robustness: bool = False,
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
) -> "Evaluation":
    """Score a run. Here and in `submit`, if no cache is named and `./cache` is absent, the run's own is used.

    Args:
        predictions: a CSV file for the id, label and score of the headline score's rows.
        robustness: also score against noise, with faces removed, by people in view, and by clip.
    """
    from egocache.heads.evaluation import evaluate

    csv_path = Path(predictions) if predictions else None
    return evaluate(*_run_and_cache(run, cache), split, device, skip_incomplete, csv_path, robustness)


def submit(run: Location, out: Location, *, cache: Location | None = None, device: str = "auto") -> "Submission":
    """Score Ego4D's test set and write the challenge's JSON file. Nothing is uploaded."""
    from egocache.heads.submission import write_submission

    return write_submission(*_run_and_cache(run, cache), Path(out), device)


def _run_and_cache(path: Location, cache: Location | None) -> tuple["Run", Cache]:
    from egocache.heads.run import Run

    run = Run(path)
    own_cache = run.config.cache
    is_named = cache or os.environ.get("EGOCACHE_CACHE") or _cache_path(None).exists()
    return run, open(cache if is_named else own_cache)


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
    from egocache.heads.sweep import sweep

    cluster = Cluster.requested(workers, scheduler, wait_s)
    return sweep(Path(file), open(cache), Path(out), settings or {}, device, cluster)


def status(cache: Location | None = None) -> reporting.Status:
    """Coverage, size and settings of every recipe, and why any clip is not ready."""
    return reporting.status(open(cache))


def use(recipe: str, cache: Location | None = None) -> None:
    """Make `stage@key` the recipe that readers get by that stage's name."""
    opened = open(cache)
    opened.store.choose([opened.recipe(recipe)])


@dataclass(frozen=True)
class Verification:
    checked: int
    recomputed: int
    damaged: list[integrity.Damage]


def verify(cache: Location | None = None, *, recompute: int = 0, device: str = "auto") -> Verification:
    """Check every checksum, and recompute that many clips to compare. `extract` repairs what is found."""
    checked, damaged = integrity.find_damage(Store(_cache_path(cache)))
    recomputed = 0
    if recompute > 0:
        from egocache.pipeline.recheck import recheck

        recomputed, differing = recheck(open(cache), recompute, device)
        damaged += differing
    return Verification(checked, recomputed, damaged)


def gc(
    cache: Location | None = None,
    *,
    delete: bool = False,
    old_recipes: bool = False,
    forget_missing_runs: bool = False,
) -> garbage.GarbageReport:
    """List abandoned files and superseded entries and, with `delete`, remove them.

    Args:
        old_recipes: also recipes that are not current and that no known run uses.
        forget_missing_runs: stop protecting runs whose folders are no longer where they were trained.
    """
    store = Store(_cache_path(cache))
    return garbage.collect(store, remove=delete, old_recipes=old_recipes, forget_missing_runs=forget_missing_runs)
