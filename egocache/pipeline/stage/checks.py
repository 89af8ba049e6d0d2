"""Checks of what a stage declares, so that its author's mistake is named before anything is computed."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from egocache.cache_schema.recipe import Column, Recipe
from egocache.cache_schema.sealed import TEXT
from egocache.pipeline.stage import DetectionStage, Stage
from egocache.support.errors import InputError
from egocache.support.settings import suggest

_INDEX_COLUMNS = ("track", "time", "present", "track_speaker", "track_start_ms", "track_end_ms")
_TYPES = (TEXT, "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def check_attributes(name: str, stage: Stage) -> None:
    for label in "upstream", "reads", "file_settings":
        if isinstance(names := getattr(stage, label), str):
            raise InputError(f"Stage '{name}': `{label}` must be a tuple, as ({names!r},) is with its comma.")
    if stage.rate_hz is not None and not 0 < stage.rate_hz < math.inf:
        raise InputError(f"Stage '{name}': `rate_hz` must be above 0, or None for one step on each track.")
    if stage.detects and not isinstance(stage, DetectionStage):
        raise InputError(f"Stage '{name}' declares `detects`, so it must be a subclass of DetectionStage.")
    if stage.context_setting not in (None, *stage.Settings.model_fields):
        raise InputError(f"Stage '{name}': `context_setting` is '{stage.context_setting}', which is not a setting.")


def check_file_settings(name: str, locations: Mapping[str, object], declared: Iterable[Path]) -> None:
    """A file setting stays out of the key, so `files` must give its file, or another would reuse these features."""
    files = [file.absolute() for file in declared]
    for key, location in locations.items():
        path = Path(str(location)).expanduser().absolute()
        related = (f.resolve() == path.resolve() or f.is_relative_to(path) or path.is_relative_to(f) for f in files)
        if location and not (any(related) if path.exists() else files):
            raise InputError(
                f"Stage '{name}' has '{key}' in `file_settings`, and `files()` does not give {location}. "
                "Return it there, so that the features are recomputed when it changes."
            )


def check_recipe(recipe: Recipe) -> None:
    name, detects = recipe.stage, recipe.traits.detects
    if "values" not in recipe.columns:
        raise InputError(f"Stage '{name}' must have a column named 'values'.")
    for label, column in recipe.columns.items():
        if not isinstance(column, Column):
            raise InputError(f"Stage '{name}': '{label}' must be a Column, as Column.of('float16', feature=8) is.")
        if column.dtype not in _TYPES:
            raise InputError(f"Stage '{name}': '{label}' has no usable type. {suggest(str(column.dtype), _TYPES)}")
        if not label.isidentifier() or label in _INDEX_COLUMNS:
            raise InputError(f"Stage '{name}': '{label}' is taken, or is not a plain word. Rename that column.")
    try:
        msgspec.convert(msgspec.to_builtins(recipe), Recipe)  # or it would be stored, and never read back
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"Stage '{name}' declares something wrongly: {error}. See docs/own-stage.md.") from None
    if detects == "utterances" and recipe.tracks != "utterance":
        raise InputError(f"Stage '{name}' detects utterances, so its `tracks` must be 'utterance'.")
    if detects in ("faces", "named faces") and (recipe.tracks, recipe.columns["values"].shape) != ("person", (4,)):
        raise InputError(f"Stage '{name}' detects faces, so it must give BOX_COLUMNS, on a track for each person.")
