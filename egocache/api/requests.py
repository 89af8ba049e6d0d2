"""From what `extract` is asked for (stages, a head or a run, and settings) to recipes."""

import os
from collections.abc import Sequence
from pathlib import Path

from egocache.api.opening import Location, Values
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.clip import DETECTION_STAGES
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.store import Store
from egocache.support.errors import InputError
from egocache.support.markers import Exact, InFloat32
from egocache.support.registry import is_file_reference, name_of
from egocache.support.terminal import log


def recipes_for(
    store: Store,
    ingested: Store,
    stages: Sequence[str],
    needed_by: Location | None,
    settings: Values,
    float32: bool,
    exact: bool,
) -> list[Recipe]:
    """`ingested` has the clips. It is `store`, except in a dry run."""
    from egocache.pipeline.extraction.defaults import stored_recipes
    from egocache.pipeline.extraction.graph import STAGES, relocated, resolve

    names = [stages] if isinstance(stages, str) else list(map(str, stages))
    fixed: list[Recipe] = []
    is_path = os.sep in str(needed_by) and not str(needed_by).endswith(".py")
    if needed_by and (is_path or Path(needed_by, "config.json").exists()):
        from egocache.heads.runs.run import Run

        fixed += Run(needed_by).scoring_recipes.values()
    elif needed_by:
        for_head = {key: value for key, value in settings.items() if "." not in key}
        inputs, coverage = _inputs_of(str(needed_by), for_head, ingested)
        names += inputs
        settings = coverage | {key: value for key, value in settings.items() if "." in key}
    elif not names:
        raise InputError("Say what to extract: --stage NAME (such as whisper), or --for HEAD (such as egoadapt).")
    defined = {*STAGES.names(), *(name_of(name) for name in names if is_file_reference(name))}
    only_cached = set() if store.is_unused() else store.state().current.keys() - defined
    pinned = [name for name in names if name in only_cached or ("@" in name and not is_file_reference(name))]
    fixed += [Cache(store.root).recipe(name) for name in pinned]
    if float32 and (mixed := [r.name for r in in_order(fixed) if r.settings.get("precision") == "auto"]):
        raise InputError(f"--float32 would make another recipe than {mixed[0]}. Leave it out, or name the stage alone.")
    moved = {f"{recipe.stage}.{key}" for recipe in in_order(fixed) for key in recipe.locations}
    fresh = [name for name in names if name not in pinned]
    unclaimed = {key: value for key, value in settings.items() if key not in moved or key.partition(".")[0] in fresh}
    detecting = sorted({key.partition(".")[0] for key in for_detection(settings)})  # they run unasked, if need be
    marked = [marker for marker, is_asked in ((Exact, exact), (InFloat32, float32)) if is_asked]
    resolved = resolve(fresh + detecting, unclaimed, marked, stored_recipes(store))
    return [relocated(recipe, settings) for recipe in fixed] + resolved[: len(fresh)]


def for_detection(settings: Values) -> Values:
    return {key: value for key, value in settings.items() if "." in key and key.partition(".")[0] in DETECTION_STAGES}


def _inputs_of(head: str, given: Values, ingested: Store) -> tuple[list[str], dict[str, object]]:
    """The stages, and the settings that make them cover the head's windows.

    In a cache without media, optional inputs that need some are left out, unless the user named them.
    """
    from egocache.heads.head import HEADS
    from egocache.pipeline.extraction.graph import STAGES
    from egocache.pipeline.stage.participant import ParticipantSettings

    settings = HEADS.find(head).Settings.parse(given, f"head '{head}'")
    inputs = settings.inputs()
    optional = [role for role in inputs if settings.roles()[role].optional and role not in given]
    has_media = not optional or any(clip.media for clip in Cache(ingested.root).catalog.clips.values())
    if left_out := [] if has_media else [inputs.pop(role) for role in optional if _needs_media(inputs[role])]:
        log.info("No clip has media, so these optional inputs of %s are left out: %s", head, ", ".join(left_out))
    coverage: dict[str, object] = {}
    default_s = ParticipantSettings.model_fields["context_s"].default
    for window_s, stage in sorted((settings.view(role).window_s or 0, stage) for role, stage in inputs.items()):
        if (
            window_s > default_s
            and STAGES.offers(stage)
            and issubclass(STAGES.find(stage).Settings, ParticipantSettings)
        ):
            coverage[f"{name_of(stage)}.context_s"] = window_s
    return list(inputs.values()), coverage


def _needs_media(name: str) -> bool:
    """With its default settings. Nothing is downloaded to find out."""
    from egocache.pipeline.extraction.graph import STAGES

    if name not in STAGES.names():
        return False
    kind = STAGES.find(name)
    stage = kind(kind.Settings())
    return ("media" in stage.reads and stage.needs_media) or any(map(_needs_media, stage.upstream))
