"""Matching a head's inputs to a cache's recipes, and saying what to type when one is not there."""

from collections.abc import Mapping

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe
from egocache.heads.head import HeadSettings
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.settings import as_options, command


def find_recipes(cache: Cache, head: str, settings: HeadSettings, given: Mapping[str, object]) -> dict[str, Recipe]:
    """The recipe for each role. `given` is what the user set, which a suggested command repeats."""
    inputs = settings.inputs()
    absent = {role: stage for role, stage in inputs.items() if "@" not in stage and stage not in cache.current}
    if not absent:
        return {role: cache.recipe(stage) for role, stage in inputs.items()}

    message = (
        f"{head} needs features that {cache.store.root} does not have: {', '.join(absent.values())}.\n"
        f"Extract them with:\n  {cache.extract_command(absent.values())}"
    )
    stand_ins = {
        role: next((stage for stage in settings.roles()[role].alternatives if stage in cache.current), "none")
        for role in absent
    }
    reduced = {**given, **stand_ins}
    try:
        type(settings).parse(reduced, head)
    except InputError:
        raise NotExtractedError(message) from None
    train = command("train-head", head, *as_options(reduced), "--cache", cache.store.root)
    raise NotExtractedError(f"{message}\nOr train on what is there already:\n  {train}")
