"""Computes the entries that a cache lacks, in this process or on a Dask cluster."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.adoption import Detectors, Finders, adopt, forget, is_adopted, plan_detection
from egocache.pipeline.extraction.engines import in_process, on_cluster
from egocache.pipeline.extraction.plan import Job, Outcome, Plan, select
from egocache.pipeline.sources.ingest import refresh
from egocache.support.cluster import Cluster
from egocache.support.errors import DamagedError, EgocacheError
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

    def describe(self) -> str:
        lines = [f"Computed {self.computed:,}, reused {self.reused:,}, failed {self.failed:,} (stage, clip) entries."]
        stages: dict[tuple[str, str], list[str]] = {}
        for failure in self.failures:
            stages.setdefault((failure["clip"], failure["cause"]), []).append(failure["stage"])
        lines += [f"Failed: clip {clip} ({', '.join(names)}): {cause}" for (clip, cause), names in stages.items()]
        return "\n".join(lines)


def extract(
    store: Store,
    recipes: Sequence[Recipe],
    splits: Sequence[str],
    device: str,
    cluster: Cluster | None,
    detection_settings: Mapping[str, object] | None = None,
    clip_ids: Collection[str] = (),
) -> ExtractReport:
    """Afterwards these recipes are the ones that readers get. A failed clip does not stop the others.

    Clips that lack the boxes or utterances which the recipes read have them detected first.
    """
    detectors = Detectors(store, recipes, detection_settings or {})
    try:
        with store.workspace() as workspace:
            catalog = fresh_catalog(store, workspace)
            selected = select(catalog, splits, clip_ids)
            finders = detectors.finders(catalog, selected)
            if recipes and not (finders or detectors.features):
                log.warning("There is nothing to detect: the clips' own annotations, which are given, always win.")
            detecting = in_order(recipe for own in finders.values() for recipe in own.values())
            detection = plan_detection(store, catalog, finders)
            outcomes = _run(store, catalog, detection, detecting, device, cluster)
            failed = {outcome.clip for outcome in outcomes if outcome.result == "failed"}
            found = {c: own for c, own in finders.items() if c not in failed and not is_adopted(catalog.clips[c], own)}
            if found:
                outcomes += _adopt_all(store, workspace, catalog, found)
                failed = {outcome.clip for outcome in outcomes if outcome.result == "failed"}
            plan = Plan.make(store, catalog, detectors.features, [clip for clip in selected if clip not in failed])
            outcomes += _run(store, catalog, plan, detectors.features, device, cluster)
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
        reused=counts["reused"] + detection.reused + plan.reused,
        failed=counts["failed"],
        failures=[{"stage": o.stage, "clip": o.clip, "cause": o.cause} for o in outcomes if o.result == "failed"],
        warnings=_warnings(outcomes),
        recipes=[recipe.name for recipe in in_order([*detecting, *detectors.features])],
    )


def _choose(store: Store, recipes: Sequence[Recipe]) -> None:
    earlier = store.state().current
    store.choose(recipes)
    for recipe in recipes:
        if earlier.get(recipe.stage, recipe.key) != recipe.key:
            back = command("use", f"{recipe.stage}@{earlier[recipe.stage][:8]}", "--cache", store.root)
            log.info("Readers of '%s' now get %s. To go back: %s", recipe.stage, recipe.name, back)


def fresh_catalog(store: Store, workspace: Path) -> Catalog:
    """With the media as it is now, and without what was detected in media that has since been replaced."""
    catalog = Catalog.read(store, store.state().catalog)
    clips = refresh(list(catalog.clips.values()))
    if touched := {clip.id for clip in clips if clip != catalog.clips[clip.id] or clip.has_stale_detections}:
        with store.changing_state() as state:
            catalog = Catalog.read(store, state.catalog)
            for clip_id in touched & catalog.clips.keys():
                clip = catalog.clips[clip_id] = catalog.clips[clip_id].refreshed()
                if clip.has_stale_detections:
                    forget(catalog, clip)
            state.catalog = catalog.write(store, workspace)
    return catalog


def _adopt_all(store: Store, workspace: Path, catalog: Catalog, found: Mapping[str, Finders]) -> list[Outcome]:
    """Updates `catalog` and the cache's own. Returns the failures."""
    failures = []
    with store.changing_state() as state:
        latest = Catalog.read(store, state.catalog)
        for clip_id, finders in found.items():
            clip = catalog.clips[clip_id]
            try:
                adopt(catalog, clip, finders, store, store, workspace)
            except DamagedError as error:
                failures.append(Outcome(next(iter(finders.values())).stage, clip_id, "failed", str(error)))
            if latest.clips.get(clip_id) == clip:  # an ingest that ran meanwhile has the last word, on labels too
                latest.put(catalog.clips[clip_id], (catalog if "spans" in finders else latest).utterances[clip_id])
        state.catalog = latest.write(store, workspace)
    return failures


def _run(
    store: Store, catalog: Catalog, plan: Plan, recipes: Sequence[Recipe], device: str, cluster: Cluster | None
) -> list[Outcome]:
    for recipe in recipes:
        store.add_recipe(recipe)
    if plan.size_bytes > (free_bytes := shutil.disk_usage(store.root).free):
        log.warning("This needs about %s, and the disk has %s free.", decimal(plan.size_bytes), decimal(free_bytes))
    outcomes: list[Outcome] = []
    is_chosen = not recipes
    for finished in _execute(store, plan, device, cluster) if plan.jobs else [[]]:
        # Not before something works, or a failure would hide the features in use.
        if not is_chosen and all(outcome.result != "failed" for outcome in finished):
            is_chosen = True
            _choose(store, recipes)
        outcomes += finished
        for text in _warnings(finished):
            log.warning("%s", text)
    if not is_chosen:
        current = store.state().current
        usable = [r for r in recipes if any(standing(store, r, clip).group for clip in catalog.clips.values())]
        _choose(store, [r for r in recipes if r in usable or r.stage not in current])
    return outcomes


def _warnings(outcomes: Sequence[Outcome]) -> list[str]:
    return list(dict.fromkeys(f"Clip {outcome.clip}: {text}" for outcome in outcomes for text in outcome.warnings))


def _execute(store: Store, plan: Plan, device: str, cluster: Cluster | None) -> Iterator[list[Outcome]]:
    shares: dict[str, float] = {}
    title, unit = ("Extracting", "s of speech") if plan.jobs[0].whole_s is None else ("Detecting", "s of video")
    with progress(title, sum(job.length_s for job in plan.jobs), unit) as advance_s:

        def advance(job: Job, share: float) -> None:
            shares[job.clip.id] = shares.get(job.clip.id, 0) + share
            advance_s(share * job.length_s)

        finished = on_cluster(store, plan, device, cluster) if cluster else in_process(store, plan, device, advance)
        for job, outcomes in finished:
            advance(job, 1 - shares.get(job.clip.id, 0))
            yield outcomes
