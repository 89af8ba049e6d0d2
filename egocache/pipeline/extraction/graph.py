"""The stage graph: from names and settings to recipes, and from a recipe back to its stage."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from egocache.cache_schema.recipe import IMPORTED as IMPORTED
from egocache.cache_schema.recipe import Column, Recipe, backbone_settings
from egocache.cache_schema.sealed import TEXT
from egocache.pipeline.extraction.defaults import anchored, kept_values, recipe_settings, restored_settings
from egocache.pipeline.stage import Stage
from egocache.support.digests import remembered_digest
from egocache.support.errors import InputError
from egocache.support.markers import Marker
from egocache.support.registry import CODE, Registry, blamed, is_file_reference, name_of
from egocache.support.settings import as_options, command, suggest
from egocache.support.terminal import log

STAGES = Registry("stage", "egocache.pipeline.builtin", Stage)  # type: ignore[type-abstract]

_INDEX_COLUMNS = ("track", "time", "present", "track_speaker", "track_start_ms", "track_end_ms")
_TYPES = (TEXT, "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def resolve(
    references: Iterable[str],
    settings: Mapping[str, object],
    marked: Iterable[type[Marker]] = (),
    stored: Sequence[Recipe] = (),
) -> list[Recipe]:
    """The recipes of these stages.

    Args:
        settings: by `STAGE.KEY`.
        marked: markers, such as `Exact`, whose values replace the defaults.
        stored: the recipes that the cache holds, current ones first.
    """
    by_stage: dict[str, dict[str, object]] = {}
    for dotted, value in settings.items():
        name, dot, key = dotted.partition(".")
        if not dot:
            raise InputError(f"--set {dotted}={value}: name the stage too, as in --set STAGE.{dotted}={value}.")
        by_stage.setdefault(name, {})[key] = value

    references = list(references)
    own_files = _own_files(references)
    stages: dict[str, Stage] = {}
    kept_settings: dict[str, object] = {}

    def values_for(name: str, follower: str | None = None) -> dict[str, object]:
        """What the user set, what the stage inherits from its leader, and what it keeps from the cache."""
        stage_class = STAGES.find(own_files.get(name, name))
        kind, leader = stage_class.Settings, stage_class.follows
        values = {key: value for marker in marked for key, value in marker.values_in(kind).items()}
        if leader:
            values |= _inherited(stage_class, values_for(leader, name))
        values |= by_stage.get(name, {})
        if not (own := [recipe for recipe in stored if recipe.stage == name]):
            return values
        # A follower's own settings may be given under its leader's name.
        known = {key: value for key, value in values.items() if key in kind.model_fields or not follower}
        with blamed(stage_class, f"Stage '{name}' cannot be set up"):
            kept = kept_values(kind.parse(known, f"stage '{name}'"), values, own)
        if any(recipe.stage == leader for recipe in stored):  # the leader decides what they share
            kept = {key: kept[key] for key in kept if key not in STAGES.find(str(leader)).Settings.model_fields}
        if not follower:
            kept_settings.update({f"{name}.{key}": value for key, value in kept.items()})
        return values | kept

    def configure(name: str, dependants: tuple[str, ...]) -> None:
        if name in dependants:
            raise InputError(f"Stages depend on each other in a circle: {' -> '.join([*dependants, name])}.")
        stage_class = STAGES.find(own_files.get(name, name))
        with blamed(stage_class, f"Stage '{name}' cannot be set up"):
            stage = stage_class(stage_class.Settings.parse(values_for(name), f"stage '{name}'"))
            _check_declarations(name, stage)
        for parent in stage.upstream:
            configure(parent, (*dependants, name))
        stages[name] = stage

    for reference in references:
        configure(name_of(reference), ())
    for name in by_stage.keys() - stages.keys() - {stage.follows for stage in stages.values()}:
        raise InputError(f"--set names '{name}', which is not a stage of this run. {suggest(name, stages)}")

    if kept_settings:
        log.info(
            "The cache holds features with %s, so that is used instead of the default. To change it, use --set.",
            ", ".join(as_options(kept_settings)[1::2]),
        )

    # Only now, with every name and setting checked, is anything downloaded.
    recipes: dict[str, Recipe] = {}
    for name, stage in stages.items():
        upstream = {parent: recipes[parent] for parent in stage.upstream}
        with blamed(type(stage), f"Stage '{name}' cannot be set up"):
            recipes[name] = _describe(name, own_files.get(name), stage, upstream)
    return [recipes[name_of(reference)] for reference in references]


def _own_files(references: list[str]) -> dict[str, str]:
    """The file for each stage that is given as one. Other stages may name it, but one name means one stage."""
    files: dict[str, str] = {}
    for reference in filter(is_file_reference, references):
        name = name_of(reference)
        first = files.setdefault(name, reference)
        is_taken = name in references and name in STAGES.names()
        if is_taken or Path(first).resolve() != Path(reference).resolve():
            raise InputError(f"{name if is_taken else first} and {reference} are both stage '{name}'. Rename a file.")
    return files


def _check_declarations(name: str, stage: Stage) -> None:
    for label in "upstream", "reads", "file_settings":
        if isinstance(names := getattr(stage, label), str):
            raise InputError(f"Stage '{name}': `{label}` must be a tuple, as ({names!r},) is with its comma.")
    if stage.rate_hz is not None and not 0 < stage.rate_hz < math.inf:
        raise InputError(f"Stage '{name}': `rate_hz` must be above 0, or None for one step on each track.")


def _inherited(follower: type[Stage], leaders_values: Mapping[str, object]) -> dict[str, object]:
    """Those that apply to the follower too. A name that neither stage has stays in, to be refused."""
    leaders = STAGES.find(follower.follows).Settings.model_fields if follower.follows else {}
    leaders_only = leaders.keys() - follower.Settings.model_fields.keys()
    return {key: value for key, value in backbone_settings(leaders_values).items() if key not in leaders_only}


def relocated(recipe: Recipe, settings: Mapping[str, object]) -> Recipe:
    """The same recipe, with its files where `STAGE.KEY` settings say that they are now."""
    return msgspec.structs.replace(
        recipe,
        upstream={name: relocated(parent, settings) for name, parent in recipe.upstream.items()},
        locations={
            key: anchored(str(settings[name])) if (name := f"{recipe.stage}.{key}") in settings else location
            for key, location in recipe.locations.items()
        },
    )


def build(recipe: Recipe) -> Stage:
    """The stage that gives exactly this recipe."""
    if IMPORTED in recipe.files:
        rate = ("--rate-hz", f"{recipe.rate_hz:.12g}") if recipe.rate_hz else ()
        again = command("import", recipe.locations[IMPORTED], "--stage", recipe.stage, *rate)
        raise InputError(
            f"{recipe.name} was imported, and cannot be computed. Bring its file up to date, then: {again}"
        )
    locations = dict(recipe.locations)
    own_file = locations.pop(CODE, None)
    stage_class = STAGES.find(own_file or recipe.stage)
    values = restored_settings(recipe, stage_class.Settings) | locations
    stage = stage_class(stage_class.Settings.parse(values, f"stage '{recipe.stage}'"))
    rebuilt = _describe(recipe.stage, own_file, stage, recipe.upstream)
    if rebuilt.key != recipe.key:
        raise InputError(
            f"Recipe {recipe.name} cannot be made here ({'; '.join(rebuilt.changes_from(recipe))}). "
            f"Restore what changed, or extract '{recipe.stage}' afresh and train on that."
        )
    return stage


def _describe(name: str, own_file: str | None, stage: Stage, upstream: dict[str, Recipe]) -> Recipe:
    settings = recipe_settings(stage.settings)
    code = STAGES.outside_code(type(stage)).items()
    declared = {label: Path(path) for label, path in stage.files().items()}
    files = declared | {f"{CODE} of {module}" if rank else CODE: path for rank, (module, path) in enumerate(code)}
    locations = {key: settings.pop(key) for key in stage.file_settings if key in settings}
    if code and not stage.deferred_files():
        _check_counted(name, locations, declared.values())
    if own_file:
        locations[CODE] = own_file
    for label, path in files.items():
        if not path.exists():
            raise InputError(f"Stage '{name}' needs {path} as its {label}, and it does not exist.")
    columns = stage.columns()
    _check_columns(name, columns)
    recipe = Recipe(
        stage=name,
        version=stage.version,
        settings=settings,
        files=stage.deferred_files() | {label: remembered_digest(path) for label, path in files.items()},
        upstream=upstream,
        reads=stage.reads,
        tracks=stage.tracks,
        rate_hz=stage.rate_hz,
        columns=columns,
        locations={key: anchored(location) for key, location in locations.items()},
        fitted_on=stage.fitted_on(),
        declared=stage.traits(),
    )
    try:
        msgspec.convert(msgspec.to_builtins(recipe), Recipe)  # or it would be stored, and never read back
    except msgspec.ValidationError as error:
        raise InputError(f"Stage '{name}' declares something wrongly: {error}. See docs/own-stage.md.") from None
    return recipe


def _check_counted(name: str, locations: Mapping[str, object], declared: Iterable[Path]) -> None:
    """A file setting stays out of the key. Unless its file counts instead, another file would reuse these features."""
    files = [file.absolute() for file in declared]
    for key, location in locations.items():
        path = Path(str(location)).expanduser().absolute()
        related = [
            f for f in files if f.resolve() == path.resolve() or f.is_relative_to(path) or path.is_relative_to(f)
        ]
        if location and not (related if path.exists() else files):
            raise InputError(
                f"Stage '{name}' has '{key}' in `file_settings`, and `files()` does not give {location}. "
                "Return it there, so that the features are recomputed when it changes."
            )


def _check_columns(name: str, columns: Mapping[str, object]) -> None:
    if "values" not in columns:
        raise InputError(f"Stage '{name}' must have a column named 'values'.")
    for label, column in columns.items():
        if not isinstance(column, Column):
            raise InputError(
                f"Stage '{name}': column '{label}' must be a Column, as Column.of('float16', feature=8) is."
            )
        if column.dtype not in _TYPES:
            raise InputError(f"Stage '{name}': '{label}' has no usable type. {suggest(str(column.dtype), _TYPES)}")
        if not label.isidentifier() or label in _INDEX_COLUMNS:
            raise InputError(f"Stage '{name}': '{label}' is taken, or is not a plain word. Rename that column.")
