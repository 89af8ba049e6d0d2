"""Matching a head's inputs to a cache's recipes, and saying what to type when one is not there."""

from collections.abc import Iterable, Mapping

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe
from egocache.heads.head import HeadSettings
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.settings import as_options, command


def find_recipes(cache: Cache, head: str, settings: HeadSettings, given: Mapping[str, object]) -> dict[str, Recipe]:
    """The recipe for each role. `given` is what the user set, which a suggested command repeats."""
    inputs, roles = settings.inputs(), settings.roles()
    recipes = {role: cache.recipe(name) for role, name in inputs.items() if "@" in name or name in cache.current}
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
    extract = follower_command(cache, unusable.values(), {unusable[r]: leaders[r] for r in leaders if r in unusable})
    message = f"{head} needs what {cache.store.root} lacks: {', '.join(lacking)}.\nExtract it with:\n  {extract}"
    reduced = dict(given)
    for role in unusable:
        reduced[role] = next((stage for stage in roles[role].alternatives if stage in cache.current), None)
    try:
        type(settings).parse(reduced, head)
    except InputError:
        raise NotExtractedError(message) from None
    train = command("train-head", head, *as_options(reduced), "--cache", cache.store.root)
    raise NotExtractedError(f"{message}\nOr train on what is there already:\n  {train}")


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
