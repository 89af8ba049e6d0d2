"""Computes the entries that a cache lacks, in this process or on a Dask cluster."""

import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.detectors import fresh_catalog
from egocache.pipeline.extraction.job import Job, Outcome, Plan
from egocache.pipeline.extraction.planner import Planner
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.extraction.translations import retire_translations
from egocache.support.cluster import Cluster
from egocache.support.errors import EgocacheError
from egocache.support.registry import CODE
from egocache.support.settings import command
from egocache.support.terminal import log, progress, some


@dataclass(frozen=True)
class ExtractReport:
    """Counts are of (stage, clip) entries."""

    computed: int
    reused: int
    failed: int
    failures: list[dict[str, str]]  # stage, clip and cause
    warnings: list[str]
    recipes: list[str]

    def describe(self) -> str:
        lines = [f"Computed {self.computed:,}, reused {self.reused:,}, failed {self.failed:,} (stage, clip) entries."]
        by_cause: dict[str, list[dict[str, str]]] = {}
        for failure in self.failures:
            by_cause.setdefault(failure["cause"], []).append(failure)
        for cause, failures in by_cause.items():
            clips, stages = (list(dict.fromkeys(each[field] for each in failures)) for field in ("clip", "stage"))
            which = f"clip {clips[0]}" if len(clips) == 1 else f"clips {some(clips)}"
            lines.append(f"Failed: {which} ({', '.join(stages)}): {cause}")
        return "\n".join(lines)


def extract(store: Store, request: Request, device: str, cluster: Cluster | None = None) -> ExtractReport:
    """Detect what the clips lack, compute the missing features, and make their recipes the ones that readers get."""
    try:
        with store.workspace() as workspace:
            planner = Planner(store, fresh_catalog(store, workspace), request)
            detection = planner.plan_detection()
            outcomes = _run(store, planner.catalog, detection, planner.detecting, device, cluster)
            undetected = {outcome.clip for outcome in outcomes if outcome.result == "failed"}
            retire_translations(store, planner.catalog, planner.features, "cpu" if cluster else device)
            plan = planner.plan_features(undetected, store, workspace)
            outcomes += _run(store, planner.catalog, plan, planner.features, device, cluster)
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(store.root):
            raise
        raise EgocacheError(
            f"Cannot write to {store.root}: {error.strerror or error}. Finished entries are kept. Make room "
            "(`egocache gc` may help) or fix the permissions, and run the same command again."
        ) from error
    counts = Counter(outcome.result for outcome in outcomes)
    return ExtractReport(
        computed=counts["computed"],
        reused=counts["reused"] + detection.reused + plan.reused,
        failed=counts["failed"],
        failures=[{"stage": o.stage, "clip": o.clip, "cause": o.cause} for o in outcomes if o.result == "failed"],
        warnings=_warnings(outcomes),
        recipes=[recipe.name for recipe in in_order([*planner.detecting, *planner.features])],
    )


def _run(
    store: Store, catalog: Catalog, plan: Plan, recipes: list[Recipe], device: str, cluster: Cluster | None
) -> list[Outcome]:
    """Carry out a plan, and make its `recipes` current."""
    for recipe in recipes:
        store.add_recipe(recipe)
    if plan.size_bytes > (free_bytes := shutil.disk_usage(store.root).free):
        log.warning("This needs about %s, and the disk has %s free.", decimal(plan.size_bytes), decimal(free_bytes))
    outcomes, shares = list(plan.failures), defaultdict[str, float](float)
    if plan.jobs:
        from egocache.pipeline.extraction.runner import in_process, on_cluster  # imports torch

        title, unit = ("Extracting", "s of speech") if plan.jobs[0].whole_s is None else ("Detecting", "s of video")
        with progress(title, sum(job.length_s for job in plan.jobs), unit) as advance_s:

            def advance(job: Job, share: float) -> None:
                shares[job.clip.id] += share
                advance_s(share * job.length_s)

            finished = on_cluster(store, plan, device, cluster) if cluster else in_process(store, plan, device, advance)
            for index, (job, results) in enumerate(finished):
                advance(job, 1 - shares[job.clip.id])
                outcomes += results
                for text in _warnings(results):
                    log.warning("%s", text)
                if index == 0:  # so that what is done can be read while the rest goes on, or if it is interrupted
                    _make_current(store, catalog, recipes, outcomes)
    if recipes:
        _make_current(store, catalog, recipes, outcomes)
    return outcomes


def _make_current(store: Store, catalog: Catalog, recipes: list[Recipe], outcomes: list[Outcome]) -> None:
    """A detector replaces any other of its kind, and never hides a user's features of the same name.

    A recipe that has failed, and has no entry at all, does not take the place of another.
    """
    failed = {outcome.stage for outcome in outcomes if outcome.result == "failed"}
    with store.changing_state() as state:
        current = {recipe.stage: recipe for recipe in store.recipes() if state.current.get(recipe.stage) == recipe.key}
        chosen = {}
        for recipe in recipes:
            earlier = current.get(recipe.stage, recipe)
            has_rival = recipe.stage in current or (recipe.traits.detects and CODE in recipe.files)
            entries = (standing(store, recipe, clip).group for clip in catalog.clips.values())
            if has_rival and recipe.stage in failed and not any(entries):
                continue
            if earlier.is_detection or not recipe.is_detection:
                chosen[recipe.stage] = recipe
                if earlier.key != recipe.key:
                    back = command("use", earlier.name, "--cache", store.root)
                    log.info("Readers of '%s' now get %s. To go back: %s", recipe.stage, recipe.name, back)
        detected = {recipe.traits.detects for recipe in chosen.values()} - {None}
        rivals = {name for name, recipe in current.items() if recipe.traits.detects in detected}
        state.current = {name: key for name, key in state.current.items() if name not in rivals}
        state.current |= {name: recipe.key for name, recipe in chosen.items()}


def _warnings(outcomes: list[Outcome]) -> list[str]:
    return list(dict.fromkeys(f"Clip {outcome.clip}: {text}" for outcome in outcomes for text in outcome.warnings))
