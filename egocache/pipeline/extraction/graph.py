"""The stage graph: from names and settings to recipes, and from a recipe back to its stage."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from egocache.cache_schema.recipe import IMPORTED, Recipe
from egocache.pipeline.extraction.request import Request, RequestedStage
from egocache.pipeline.stage import Stage
from egocache.pipeline.stage.checks import check_attributes, check_file_settings, check_recipe
from egocache.support.digests import remembered_digest
from egocache.support.errors import InputError
from egocache.support.markers import Earlier, Exact, FormerDefault, FullPrecision
from egocache.support.registry import CODE, Registry, blamed, is_file_reference, name_of
from egocache.support.settings import Settings, StageSettings, command

STAGES = Registry("stage", "egocache.pipeline.builtin", Stage)  # type: ignore[type-abstract]


class Graph:
    """A request's stages, their fallbacks and all those upstream of them, each with its settings.

    Making one checks every name and setting. Nothing is downloaded until a `recipe` is asked for.

    Args:
        stored: the recipes that the cache holds, current ones first.
        substitutes: by name, the stage that takes another's place wherever that is upstream.
    """

    def __init__(
        self, request: Request, stored: Sequence[Recipe] = (), substitutes: Mapping[str, str] | None = None
    ) -> None:
        self._request, self._stored, self._substitutes = request, stored, substitutes or {}
        references = [name for stage in request.stages for name in (stage.reference, stage.fallback) if name]
        self._own_files = _own_files(references)
        self._upstream: dict[str, dict[str, str]] = {}
        self._recipes: dict[str, Recipe] = {}
        self.stages: dict[str, Stage] = {}
        self.kept: dict[str, object] = {}  # by `STAGE.KEY`, the values that came from the cache in place of defaults
        for reference in references:
            self._add(name_of(reference), ())

    def needs_media(self, name: str) -> bool:
        stage, upstream = self.stages[name], self._upstream[name].values()
        return ("media" in stage.reads and stage.needs_media) or any(map(self.needs_media, upstream))

    def recipe(self, name: str) -> Recipe:
        """It holds its weights' digests, so they are downloaded if need be."""
        if name not in self._recipes:
            upstream = {label: self.recipe(parent) for label, parent in self._upstream[name].items()}
            with blamed(type(self.stages[name]), f"Stage '{name}' cannot be set up"):
                self._recipes[name] = _describe(name, self._own_files.get(name), self.stages[name], upstream)
        return self._recipes[name]

    def _add(self, name: str, dependants: tuple[str, ...]) -> None:
        if name in dependants:
            raise InputError(f"Stages depend on each other in a circle: {' -> '.join([*dependants, name])}.")
        if name in self.stages:
            return
        kind = STAGES.find(self._own_files.get(name, name))
        with blamed(kind, f"Stage '{name}' cannot be set up"):
            stage = kind(kind.Settings.parse(self._values_for(name, kind), f"stage '{name}'"))
            check_attributes(name, stage)
        substitutes = {label: other for label, other in self._substitutes.items() if other != name}
        self._upstream[name] = {label: substitutes.get(label, label) for label in stage.upstream}
        for parent in self._upstream[name].values():
            self._add(parent, (*dependants, name))
        self.stages[name] = stage

    def _values_for(self, name: str, kind: type[Stage]) -> dict[str, object]:
        """The settings that replace a stage's defaults.

        `--set` wins, then what a follower inherits from its leader, then `--exact` and the like, and then the cache.
        """
        request, fields = self._request, kind.Settings.model_fields
        values = {key: value for marker in request.marked for key, value in marker.values_in(kind.Settings).items()}
        windows_s = [stage.context_s for stage in request.stages if name in (name_of(stage.reference), stage.fallback)]
        context = fields.get(key := kind.context_setting or "")
        if context and not context.is_required() and max(windows_s, default=0) > context.default:
            values[key] = max(windows_s)
        leaders_keys: Collection[str] = ()
        if kind.follows and kind.follows != name:
            leader = STAGES.find(self._own_files.get(kind.follows, kind.follows))
            leaders_keys = leader.Settings.model_fields.keys()
            unshared = {*leader.unshared_settings, *(leaders_keys - fields.keys())}
            values |= {k: value for k, value in self._values_for(kind.follows, leader).items() if k not in unshared}
        values |= request.settings.get(name, {})
        # A leader that the cache lacks goes by its followers, so that it matches them.
        stored = [recipe for recipe in self._stored if recipe.stage == name]
        stored = stored or [recipe for recipe in self._stored if recipe.traits.follows == name]
        for key, value in _kept_values(name, kind.Settings, values, stored).items():
            if key not in leaders_keys:
                values[key] = self.kept[f"{name}.{key}"] = value
        return values


def _kept_values(
    name: str, kind: type[Settings], given: Mapping[str, object], stored: Sequence[Recipe]
) -> dict[str, object]:
    """The values from a stage's stored recipes that replace its defaults, so that an upgrade recomputes nothing.

    A stored recipe is used whole if it differs only in former defaults and, failing that, also in more exact values.
    If none fits, the new recipe takes the former defaults of the current one, so that the two can be compared.
    """
    if not stored:
        return {}
    own = {key: value for key, value in given.items() if key in kind.model_fields}  # the rest may be a follower's
    wanted = kind.parse(own, f"stage '{name}'").model_dump(mode="json")
    former = [*FormerDefault.values_in(kind).items()]
    more_exact = [*Exact.values_in(kind).items(), *FullPrecision.values_in(kind).items()]

    def differences(recipe: Recipe) -> dict[str, object]:
        values = (Earlier.values_in(kind) | recipe.settings | recipe.locations).items()
        asked = wanted | {key: _anchored(wanted.get(key)) for key in recipe.locations}
        return {key: value for key, value in values if key in wanted and value != asked[key]}

    candidates = [differences(recipe) for recipe in stored]
    for allowed in former, former + more_exact:
        for candidate in candidates:
            if all(item in allowed for item in candidate.items()) and not candidate.keys() & given.keys():
                return candidate
    return {key: value for key, value in candidates[0].items() if (key, value) in former and key not in given}


def resolve(references: Sequence[str], settings: StageSettings) -> list[Recipe]:
    """The recipes that these stages would have in an empty cache."""
    graph = Graph(Request([RequestedStage(reference) for reference in references], settings=settings))
    return [graph.recipe(name_of(reference)) for reference in references]


def _own_files(references: Sequence[str]) -> dict[str, str]:
    """The file for each stage that is given as one. Other stages may name it, but one name means one stage."""
    files: dict[str, str] = {}
    for reference in filter(is_file_reference, references):
        name = name_of(reference)
        first = files.setdefault(name, reference)
        is_taken = name in references and name in STAGES.names()
        if is_taken or Path(first).resolve() != Path(reference).resolve():
            raise InputError(f"{name if is_taken else first} and {reference} are both stage '{name}'. Rename a file.")
    return files


def relocated(recipe: Recipe, settings: StageSettings) -> Recipe:
    """The same recipe, with its files where the settings say that they are now."""
    moved = settings.get(recipe.stage, {})
    return msgspec.structs.replace(
        recipe,
        upstream={name: relocated(parent, settings) for name, parent in recipe.upstream.items()},
        locations={key: _anchored(str(moved[key])) if key in moved else old for key, old in recipe.locations.items()},
    )


def reference_of(recipe: Recipe) -> str:
    """The name or the file by which the recipe's stage is found."""
    return str(recipe.locations.get(CODE, recipe.stage))


def values_of(recipe: Recipe) -> dict[str, object]:
    """All the settings that its stage needs in order to give this recipe again."""
    locations = {key: location for key, location in recipe.locations.items() if key != CODE}
    return Earlier.values_in(STAGES.find(reference_of(recipe)).Settings) | recipe.settings | locations


def build(recipe: Recipe) -> Stage:
    """The stage that gives exactly this recipe."""
    if IMPORTED in recipe.files:
        rate = ("--rate-hz", f"{recipe.rate_hz:.12g}") if recipe.rate_hz else ()
        again = command("import", recipe.locations[IMPORTED], "--stage", recipe.stage, *rate)
        raise InputError(f"{recipe.name} was imported, and cannot be computed. Update its file, then run: {again}")
    kind = STAGES.find(reference_of(recipe))
    stage = kind(kind.Settings.parse(values_of(recipe), f"stage '{recipe.stage}'"))
    rebuilt = _describe(recipe.stage, recipe.locations.get(CODE), stage, recipe.upstream)
    if rebuilt.key != recipe.key:
        raise InputError(
            f"Recipe {recipe.name} cannot be made here ({'; '.join(rebuilt.changes_from(recipe))}). "
            f"Restore what changed, or extract '{recipe.stage}' afresh and train on that."
        )
    return stage


def recipe_settings(settings: Settings) -> dict[str, object]:
    """The settings as a recipe has them: without those that are at their `Earlier` value."""
    earlier = Earlier.values_in(type(settings)).items()
    return {key: value for key, value in settings.model_dump(mode="json").items() if (key, value) not in earlier}


def _anchored(location: object) -> object:
    """A local path is made absolute, so that workers and later commands find it from anywhere."""
    if location and isinstance(location, str) and (path := Path(location).expanduser()).exists():
        return str(path.absolute())
    return location


def _describe(name: str, own_file: str | None, stage: Stage, upstream: dict[str, Recipe]) -> Recipe:
    settings = recipe_settings(stage.settings)
    code = STAGES.outside_code(type(stage)).items()
    declared = {label: Path(path) for label, path in stage.files().items()}
    files = declared | {f"{CODE} of {module}" if rank else CODE: path for rank, (module, path) in enumerate(code)}
    locations = {key: settings.pop(key) for key in stage.file_settings if key in settings}
    if code and not stage.deferred_files():
        check_file_settings(name, locations, declared.values())
    if own_file:
        locations[CODE] = own_file
    for label, path in files.items():
        if not path.exists():
            raise InputError(f"Stage '{name}' needs {path} as its {label}, and it does not exist.")
    recipe = Recipe(
        stage=name,
        version=stage.version,
        settings=settings,
        files=stage.deferred_files() | {label: remembered_digest(path) for label, path in files.items()},
        upstream=upstream,
        reads=stage.reads,
        tracks=stage.tracks,
        rate_hz=stage.rate_hz,
        columns=stage.columns(),
        locations={key: _anchored(location) for key, location in locations.items()},
        fitted_on=stage.fitted_on(),
        declared=stage.traits(),
    )
    check_recipe(recipe)
    return recipe
