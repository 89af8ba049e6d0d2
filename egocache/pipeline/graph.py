"""The stage graph: from names and settings to recipes, and from a recipe back to its stage."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from egocache.cache_schema.recipe import Recipe, backbone_settings
from egocache.pipeline.stage import Stage
from egocache.support.digests import remembered_digest
from egocache.support.errors import InputError
from egocache.support.registry import Registry, is_file_reference, name_of
from egocache.support.settings import suggest

STAGES = Registry("stage", "egocache.pipeline.stages", Stage)  # type: ignore[type-abstract]

_CODE = "code"  # a stage in the user's own file depends on that file as on any other


def resolve(references: Iterable[str], settings: Mapping[str, object], float32: bool = False) -> list[Recipe]:
    """The recipes of these stages. `settings` has keys of the form `STAGE.KEY`."""
    by_stage: dict[str, dict[str, object]] = {}
    for dotted, value in settings.items():
        name, dot, key = dotted.partition(".")
        if not dot:
            raise InputError(f"--set {dotted}={value}: name the stage too, as in --set STAGE.{dotted}={value}.")
        by_stage.setdefault(name, {})[key] = value

    references = list(references)
    own_files = {name_of(reference): reference for reference in references if is_file_reference(reference)}
    stages: dict[str, Stage] = {}

    def configure(name: str, dependants: tuple[str, ...]) -> None:
        if name in dependants:
            raise InputError(f"Stages depend on each other in a circle: {' -> '.join([*dependants, name])}.")
        stage_class = STAGES.find(own_files.get(name, name))
        values = _inherited(stage_class, by_stage.get(stage_class.follows or "", {})) | by_stage.get(name, {})
        if float32 and "precision" in stage_class.Settings.model_fields:
            values = {"precision": "float32", **values}
        stage = stage_class(stage_class.Settings.parse(values, f"stage '{name}'"))
        for parent in stage.upstream:
            configure(parent, (*dependants, name))
        stages[name] = stage

    for reference in references:
        configure(name_of(reference), ())
    for name in by_stage.keys() - stages.keys() - {stage.follows for stage in stages.values()}:
        raise InputError(f"--set names '{name}', which is not a stage of this run. {suggest(name, stages)}")

    # Only now, with every name and setting checked, is anything downloaded.
    recipes: dict[str, Recipe] = {}
    for name, stage in stages.items():
        upstream = {parent: recipes[parent] for parent in stage.upstream}
        recipes[name] = _describe(name, own_files.get(name), stage, upstream)
    return [recipes[name_of(reference)] for reference in references]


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
            key: _anchored(str(settings[name])) if (name := f"{recipe.stage}.{key}") in settings else location
            for key, location in recipe.locations.items()
        },
    )


def build(recipe: Recipe) -> Stage:
    """The stage that gives exactly this recipe."""
    locations = dict(recipe.locations)
    own_file = locations.pop(_CODE, None)
    stage_class = STAGES.find(own_file or recipe.stage)
    stage = stage_class(stage_class.Settings.parse(recipe.settings | locations, f"stage '{recipe.stage}'"))
    rebuilt = _describe(recipe.stage, own_file, stage, recipe.upstream)
    if rebuilt.key != recipe.key:
        raise InputError(
            f"Recipe {recipe.name} cannot be made here ({'; '.join(rebuilt.changes_from(recipe))}). "
            f"Restore what changed, or extract '{recipe.stage}' afresh and train on that."
        )
    return stage


def _describe(name: str, own_file: str | None, stage: Stage, upstream: dict[str, Recipe]) -> Recipe:
    settings = stage.settings.model_dump(mode="json")
    files = stage.files()
    locations = {key: settings.pop(key) for key in stage.file_settings}
    if own_file:
        files[_CODE], locations[_CODE] = Path(own_file), own_file
    for label, path in files.items():
        if not path.exists():
            raise InputError(f"Stage '{name}' needs {path} as its {label}, and it does not exist.")
    columns = stage.columns()
    if "values" not in columns:
        raise InputError(f"Stage '{name}' must have a column named 'values'.")
    return Recipe(
        stage=name,
        version=stage.version,
        settings=settings,
        files=stage.deferred_files() | {label: remembered_digest(path) for label, path in files.items()},
        upstream=upstream,
        reads=stage.reads,
        tracks=stage.tracks,
        rate_hz=stage.rate_hz,
        columns=columns,
        locations={key: _anchored(location) for key, location in locations.items()},
        fitted_on=stage.fitted_on(),
    )


def _anchored(location: str | None) -> str | None:
    """A local path is made absolute, so that workers and later commands find it from anywhere."""
    if location and (path := Path(location).expanduser()).exists():
        return str(path.absolute())
    return location
