"""From what `extract` is given (stages, a head or a run, and settings) to one `Request`."""

import os
from collections.abc import Sequence
from pathlib import Path

from egocache.api.opening import Location, Values
from egocache.cache_schema.recipe import Recipe
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.support.errors import InputError
from egocache.support.markers import Exact, InFloat32
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import StageSettings, by_stage


def parse_request(
    stages: Sequence[str],
    needed_by: Location | None,
    settings: Values | None,
    splits: Sequence[str],
    *,
    float32: bool,
    exact: bool,
    trust_code: bool,
) -> Request:
    """The arguments are those of `extract`."""
    if not (stages or needed_by):
        raise InputError("Say what to extract: --stage NAME (such as whisper), or --for HEAD (such as egoadapt).")
    requested = [RequestedStage(str(reference)) for reference in _as_list(stages)]
    recipes: list[Recipe] = []
    settings = settings or {}
    if needed_by and not _is_run(str(needed_by)):
        for_head = {key: value for key, value in settings.items() if "." not in key}
        for_stages = by_stage({key: value for key, value in settings.items() if key not in for_head})
        requested += _inputs_of(str(needed_by), for_head, for_stages)
    else:
        for_stages = by_stage(settings)
        if needed_by:
            from egocache.heads.runs.run import Run  # imports torch

            recipes = Run(needed_by, trust_code).recipes_to_extract()
    return Request(
        stages=requested,
        recipes=recipes,
        settings=for_stages,
        marked=[marker for marker, is_asked_for in ((Exact, exact), (InFloat32, float32)) if is_asked_for],
        needs_utterances=bool(needed_by),
        splits=_as_list(splits),
    )


def _as_list(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _is_run(needed_by: str) -> bool:
    return (os.sep in needed_by and not is_file_reference(needed_by)) or Path(needed_by, "config.json").exists()


def _inputs_of(head: str, given: Values, for_stages: StageSettings) -> list[RequestedStage]:
    """An input that the user names, or gives a setting to, is never replaced."""
    from egocache.heads.head import HEADS  # imports torch

    kind = HEADS.find(head).Settings
    settings, roles, fallbacks = kind.parse(given, f"head '{head}'"), kind.roles(), kind.fallbacks(given)
    return [
        RequestedStage(
            reference,
            fallback=None if name_of(reference) in for_stages else fallbacks.get(role),
            is_optional=roles[role].optional and role not in given,
            is_training_only=roles[role].training_only,
            context_s=settings.view(role).window_s or 0,
        )
        for role, reference in settings.inputs().items()
    ]
