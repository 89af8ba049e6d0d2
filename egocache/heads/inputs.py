"""Matching a head's inputs to a cache's recipes, and saying what to type when one is not there."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe
from egocache.heads.head import HEADS, HeadSettings, Input
from egocache.support.digests import digest_file
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.registry import CODE, is_file_reference, name_of
from egocache.support.settings import as_options, command

EVALUATION_NOISE = "whisper-noisy-eval"


def settings_for(cache: Cache, head: str, given: Mapping[str, object]) -> HeadSettings:
    """`given` is what the user set. Optional inputs that it leaves open take what the cache has."""
    kind = HEADS.find(head).Settings
    defaults = kind.parse(given, f"head '{head}'")
    found = {
        role: _first_in(cache, [getattr(defaults, role), *mark.alternatives])
        for role, mark in kind.roles().items()
        if mark.optional and role not in given
    }
    return kind.parse({**given, **found}, f"head '{head}'")


def find_recipes(
    cache: Cache, head: str, settings: HeadSettings, given: Mapping[str, object], options: Sequence[object] = ()
) -> dict[str, Recipe]:
    """The recipe for each role. A suggested command repeats `given` and `options`."""
    inputs, roles = settings.inputs(), settings.roles()
    names = {role: name_of(reference) for role, reference in inputs.items()}
    recipes = {role: cache.recipe(name) for role, name in names.items() if "@" in name or name in cache.current}
    for role, recipe in recipes.items():
        _check_layout(head, role, roles[role], recipe)
        _check_code(cache, role, inputs[role], recipe)
    leaders = {role: recipes[leader] for role in inputs if (leader := roles[role].follows) in recipes}
    unusable = {
        role: name.partition("@")[0]
        for role, name in inputs.items()
        if role not in recipes or (role in leaders and not is_follower(recipes[role], leaders[role]))
    }
    if not unusable:
        return recipes

    lacking = [
        stage + f" that matches {leaders[role].name}" if role in leaders else stage for role, stage in unusable.items()
    ]
    held = ", ".join(cache.stages) or "none"
    message = f"{head} needs what {cache.store.root} lacks: {', '.join(dict.fromkeys(lacking))} (it has: {held})."
    followers = {unusable[role]: leader for role, leader in leaders.items() if role in unusable}
    if all(stage.startswith(leader.stage) for stage, leader in followers.items()):  # else no such stage exists
        message += f"\nExtract it with:\n  {follower_command(cache, dict.fromkeys(unusable.values()), followers)}"
    reduced = {**given, **{role: _first_in(cache, roles[role].alternatives) for role in unusable}}
    try:
        type(settings).parse(reduced, head)
    except InputError:
        raise NotExtractedError(message) from None
    train = command("train-head", head, *as_options(reduced), *options, "--cache", cache.store.root)
    raise NotExtractedError(f"{message}\nOr train on what is there already:\n  {train}")


def _first_in(cache: Cache, stages: Iterable[str]) -> str | None:
    return next((stage for stage in stages if stage in cache.current), None)


def _check_code(cache: Cache, role: str, reference: str, recipe: Recipe) -> None:
    """Editing a stage's file invalidates its features, unless their very recipe is asked for."""
    path = Path(reference if is_file_reference(reference) else recipe.locations.get(CODE, ""))
    if "@" not in name_of(reference) and path.is_file() and digest_file(path) != recipe.files.get(CODE):
        raise NotExtractedError(
            f"{recipe.name} was not made by {path} as it is now. Run: {cache.extract_command([str(path)])}"
            f"\nOr keep the old features with --set {role}={recipe.name}."
        )


def _check_layout(head: str, role: str, mark: Input, recipe: Recipe) -> None:
    column = recipe.columns["values"]
    if recipe.stage == EVALUATION_NOISE:
        problem = "its noise is kept for evaluation"
    elif len(column.axes) != mark.axes:
        problem = f"each of its steps has {len(column.axes)} axes {dict(column.axes)}, and {mark.axes} are needed"
    elif mark.rate_hz not in (None, recipe.rate_hz):
        problem = f"it has {recipe.rate_hz or 0:g} steps a second, and {mark.rate_hz:g} are needed"
    else:
        return
    raise InputError(f"{recipe.name} cannot be the '{role}' of {head}: {problem}. Choose another with --set {role}=.")


def is_follower(recipe: Recipe, leader: Recipe) -> bool:
    """Whether it comes from the same backbone, as noisy features must if they are to stand in for clean ones."""
    has_same_files = leader.files.items() <= recipe.files.items()
    return has_same_files and leader.backbone_settings.items() <= recipe.settings.items()


def follower_command(cache: Cache, stages: Iterable[str], leaders: Mapping[str, Recipe], *options: str) -> str:
    """The command that extracts these stages, each of those in `leaders` with its leader's backbone."""
    settings = {
        f"{stage}.{key}": value
        for stage, leader in leaders.items()
        for key, value in (leader.locations | leader.backbone_settings).items()
    }
    return cache.extract_command(stages, *as_options(settings), *options)
