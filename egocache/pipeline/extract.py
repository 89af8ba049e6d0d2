"""Computes the entries that a cache lacks, in this process or on a Dask cluster."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog, record_media
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.engines import in_process, on_cluster
from egocache.pipeline.ingest import refresh
from egocache.pipeline.plan import Job, Outcome, Plan
from egocache.support.cluster import Cluster
from egocache.support.errors import EgocacheError
from egocache.support.settings import command
from egocache.support.terminal import log, progress


@dataclass(frozen=True)
class ExtractReport:
    """Counts are of (stage, clip) entries."""

    computed: int
    reused: int
    failed: int
    failures: list[dict[str, str]]  # stage, clip and cause
    warnings: list[str]
    recipes: list[str]


def extract(
    store: Store, recipes: Sequence[Recipe], splits: Sequence[str], device: str, cluster: Cluster | None
) -> ExtractReport:
    """Afterwards these recipes are the ones that readers get. A failed clip does not stop the others."""
    recipes = in_order(recipes)
    outcomes: list[Outcome] = []
    warnings: dict[str, None] = {}
    try:
        with store.workspace() as workspace:
            catalog = _fresh_catalog(store, workspace)
            plan = Plan.make(store, catalog, recipes, splits)
            for recipe in recipes:
                store.add_recipe(recipe)
            if plan.size_bytes > (free_bytes := shutil.disk_usage(store.root).free):
                log.warning(
                    "This needs about %s, and the disk has %s free.",
                    decimal(plan.size_bytes),
                    decimal(free_bytes),
                )
            is_chosen = False
            for finished in _execute(store, plan, device, cluster) if plan.jobs else [[]]:
                # Not before something works, or a failure would hide the features in use.
                if not is_chosen and all(outcome.result != "failed" for outcome in finished):
                    is_chosen = True
                    _choose(store, recipes)
                outcomes += finished
                for text in dict.fromkeys(f"Clip {o.clip}: {text}" for o in finished for text in o.warnings):
                    log.warning("%s", text)
                    warnings[text] = None
            if not is_chosen:
                clips = catalog.clips.values()
                current = store.state().current
                usable = [r for r in recipes if any(standing(store, r, clip).group for clip in clips)]
                _choose(store, [r for r in recipes if r in usable or r.stage not in current])
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(store.root):
            raise
        raise EgocacheError(
            f"Cannot write to {store.root}: {error.strerror or error}. Finished entries are kept. Make room "
            "(`egocache gc` may help) or mend the permissions, and run the same command again."
        ) from error
    counts = Counter(outcome.result for outcome in outcomes)
    return ExtractReport(
        computed=counts["computed"],
        reused=counts["reused"] + plan.reused,
        failed=counts["failed"],
        failures=[{"stage": o.stage, "clip": o.clip, "cause": o.cause} for o in outcomes if o.result == "failed"],
        warnings=list(warnings),
        recipes=[recipe.name for recipe in recipes],
    )


def _choose(store: Store, recipes: Sequence[Recipe]) -> None:
    earlier = store.state().current
    store.choose(recipes)
    for recipe in recipes:
        if earlier.get(recipe.stage, recipe.key) != recipe.key:
            back = command("use", f"{recipe.stage}@{earlier[recipe.stage][:8]}", "--cache", store.root)
            log.info("Readers of '%s' now get %s. To go back: %s", recipe.stage, recipe.name, back)


def _fresh_catalog(store: Store, workspace: Path) -> Catalog:
    catalog = Catalog.read(store, store.state().catalog)
    touched = {clip.id: clip for clip in refresh(list(catalog.clips.values())) if clip != catalog.clips[clip.id]}
    if touched:
        record_media(store, workspace, touched)
        catalog.clips |= touched
    return catalog


def _execute(store: Store, plan: Plan, device: str, cluster: Cluster | None) -> Iterator[list[Outcome]]:
    shares: dict[str, float] = {}
    with progress("Extracting", sum(job.speech_s for job in plan.jobs), "s of speech") as advance_s:

        def advance(job: Job, share: float) -> None:
            shares[job.clip.id] = shares.get(job.clip.id, 0) + share
            advance_s(share * job.speech_s)

        finished = on_cluster(store, plan, device, cluster) if cluster else in_process(store, plan, device, advance)
        for job, outcomes in finished:
            advance(job, 1 - shares.get(job.clip.id, 0))
            yield outcomes
