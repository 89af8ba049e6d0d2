"""Getting datasets and features into a cache, and out again."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egocache.api.opening import Location, Values, cache_path, open
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.support.cluster import Cluster
from egocache.support.errors import InputError
from egocache.support.markers import Exact, FullPrecision
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import by_stage
from egocache.support.terminal import Described, log

if TYPE_CHECKING:
    from egocache.exchange.importing import ImportReport
    from egocache.pipeline.extraction.estimate import Estimate
    from egocache.pipeline.extraction.extract import ExtractReport
    from egocache.pipeline.sources.ingest import IngestReport


def ingest(
    *paths: Location, cache: Location | None = None, replace: bool = False, rotate: int | None = None
) -> "IngestReport":
    """Register Ego4D downloads, folders of tables, or plain videos. On any error the catalog stays as it was.

    Args:
        replace: a clip may take the place of a different one with the same id from another dataset. Plain videos
            that were deleted are dropped, even if they have features.
        rotate: degrees to turn plain videos clockwise.
    """
    from egocache.pipeline.sources.ingest import ingest

    return ingest(Store(cache_path(cache)), [Path(path) for path in paths], replace, rotation_deg=rotate)


def extract(
    path: Location | None = None,
    *,
    stages: Sequence[str] = (),
    needed_by: Location | None = None,
    settings: Values | None = None,
    float32: bool = False,
    exact: bool = False,
    trust_code: bool = False,
    splits: Sequence[str] = (),
    cache: Location | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    wait_s: float = 10,
) -> "ExtractReport":
    """Compute what is missing, upstream stages included, after ingesting `path` if it is given.

    Where a clip lacks the boxes or utterances that these stages read, they are detected first. A clip that fails,
    or a stage whose weights cannot be had, does not stop the others: see the report's `failures`.

    Args:
        stages: names, `name@key` for recipes that the cache has, or paths of Python files.
        needed_by: a head, for its inputs, or a run's folder, for the very recipes that it was trained on.
        settings: `STAGE.KEY` for stages, and plain keys for the head.
        float32: no mixed precision, in any stage.
        exact: no thinning, no skipped frames and no int8, in any stage.
        trust_code: run the stage files that are stored in the run `needed_by`.
        splits: only these splits' clips.
        workers: start a local Dask cluster of this many processes.
        scheduler: join a Dask cluster, waiting up to `wait_s` for its first worker.
    """
    from egocache.pipeline.extraction.extract import extract

    request = parse_request(stages, needed_by, settings, float32, exact, trust_code, splits)
    cluster = Cluster.requested(workers, scheduler, wait_s)
    store = Store(cache_path(cache))
    if path:
        log.info("%s", ingest(path, cache=store.root).describe())
    open(store.root).refuse_changed_files()
    return extract(store, request, device, cluster)


def dry_run(
    path: Location | None = None, *, cache: Location | None = None, device: str = "auto", **request: Any
) -> "Estimate":
    """What `extract` would compute, and its time and disk. The cache is left as it is.

    It takes the arguments of `extract`, apart from those for workers.
    """
    from egocache.pipeline.extraction.estimate import estimate, scratch_copy

    parsed, store = parse_request(**request), Store(cache_path(cache))
    with scratch_copy(store) as scratch:
        if path:
            ingest(path, cache=scratch.root)
        elif not store.is_unused():
            open(store.root).refuse_changed_files()
        return estimate(store, scratch, parsed, device)


def parse_request(
    stages: Sequence[str] = (),
    needed_by: Location | None = None,
    settings: Values | None = None,
    float32: bool = False,
    exact: bool = False,
    trust_code: bool = False,
    splits: Sequence[str] = (),
) -> Request:
    """One `Request` from the arguments of `extract`."""
    if not (stages or needed_by):
        raise InputError("Say what to extract: --stage NAME (such as whisper), or --for HEAD (such as egoadapt).")
    target, settings = str(needed_by or ""), settings or {}
    is_run = (os.sep in target and not is_file_reference(target)) or Path(target, "config.json").exists()
    for_head = {key: value for key, value in settings.items() if "." not in key and target and not is_run}
    for_stages = by_stage({key: value for key, value in settings.items() if key not in for_head})
    requested = [RequestedStage(str(reference)) for reference in ([stages] if isinstance(stages, str) else stages)]
    recipes = []
    if is_run:
        from egocache.heads.runs.run import Run  # imports torch

        recipes = Run(target, trust_code).recipes_to_extract()
    elif target:
        from egocache.heads.head import HEADS  # imports torch

        kind = HEADS.find(target).Settings
        head, roles, fallbacks = kind.parse(for_head, f"head '{target}'"), kind.roles(), kind.fallbacks(for_head)
        for role, reference in head.inputs().items():
            fallback = None if name_of(reference) in for_stages else fallbacks.get(role)  # a setting names it too
            is_optional, window_s = roles[role].optional and role not in for_head, head.view(role).window_s or 0
            requested.append(RequestedStage(reference, fallback, is_optional, roles[role].training_only, window_s))
    marked = [marker for marker, is_asked_for in ((Exact, exact), (FullPrecision, float32)) if is_asked_for]
    splits = [splits] if isinstance(splits, str) else splits
    return Request(requested, recipes, for_stages, marked, needs_utterances=bool(target), splits=splits)


def export(
    out: Location,
    *,
    stages: Sequence[str] = (),
    splits: Sequence[str] = (),
    skip_incomplete: bool = False,
    elan: bool = False,
    cache: Location | None = None,
) -> Described:
    """Write features to an HDF5 file (`.h5` or `.hdf5`), or else utterances and boxes to a folder of tables.

    With `elan`, the folder has an ELAN document for each clip in place of utterances.csv.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() in (".h5", ".hdf5"):
        if elan:
            raise InputError("--elan writes a folder of ELAN files. Name a folder.")
        from egocache.exchange.hdf5 import export_hdf5

        return export_hdf5(open(cache), path, stages, splits, skip_incomplete)
    if stages or splits or skip_incomplete:
        raise InputError(f"{path} would get tables, which hold no features. For features, name a file ending in .h5.")
    from egocache.exchange.tables import export_tables

    return export_tables(open(cache), path, elan)


def import_features(
    path: Location, stage: str, *, rate_hz: float | None = None, cache: Location | None = None
) -> "ImportReport":
    """Bring in features computed elsewhere, from an HDF5 file or a folder of `.npy` files, as a stage."""
    from egocache.exchange.importing import import_features

    opened = open(cache)
    opened.refuse_changed_files()
    return import_features(opened.store, Path(path).expanduser(), stage, rate_hz)
