"""Matching a head's inputs to a cache's recipes, and saying what to type when one is not there."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from egocache.cache_schema.dataset import UtteranceDataset
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe
from egocache.heads.head import HEADS, HeadSettings, Input
from egocache.support.digests import digest_file
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.registry import CODE, is_file_reference, name_of
from egocache.support.settings import as_options, command
from egocache.support.terminal import some


def settings_for(cache: Reader, head: str, given: Mapping[str, object]) -> HeadSettings:
    """The settings that the user gave. Optional inputs and those with a fallback take what the cache has."""
    kind = HEADS.find(head).Settings
    defaults = kind.parse(given, f"head '{head}'")
    found, fallbacks = {}, kind.fallbacks(given)
    for role, mark in kind.roles().items():
        default = getattr(defaults, role)
        if role in fallbacks:
            found[role] = _first_in(cache, [default, fallbacks[role]]) or default
        elif mark.optional and role not in given:
            found[role] = _first_in(cache, [default, *mark.alternatives])
    return kind.parse({**given, **found}, f"head '{head}'")


def describe_stand_ins(settings: HeadSettings, given: Mapping[str, object]) -> dict[str, str]:
    """For each role that has fallen back, a sentence that says so, and how to get the default input."""
    defaults = {role: field.default for role, field in type(settings).model_fields.items()}
    return {
        role: f"Input {role} is {stage}, and not the paper's {defaults[role]}, which the cache lacked. For the paper's "
        f"input, run `egocache extract --stage {defaults[role]}`, which says how to get its weights, and train again."
        for role, stage in settings.fallbacks(given).items()
        if getattr(settings, role) == stage
    }


def silent_wearer_warning(settings: HeadSettings, data: UtteranceDataset) -> str | None:
    """What to tell the user if the head reads the wearer's turns, and some clips have none."""
    if not (data.turns > 1 or any(settings.roles()[role].marks_wearer for role in data.recipes)):
        return None
    catalog = data.cache.catalog
    clips = [clip for clip in map(catalog.clips.__getitem__, data.clips) if not (clip.media and clip.media.is_segment)]
    silent = sorted(c.id for c in clips if all(each.span.speaker != c.wearer for each in catalog.utterances[c.id]))
    if not silent:
        return None
    return (
        f"This head reads the wearer's turns, and {len(silent):,} of {len(clips):,} clips have none: {some(silent)}. "
        "It scores far worse without them. If the wearer does speak there, list their utterances, and give their "
        "speaker id as the clip's `wearer`."
    )


def find_recipes(
    cache: Reader, head: str, settings: HeadSettings, given: Mapping[str, object], options: Sequence[object] = ()
) -> dict[str, Recipe]:
    """The recipe for each role. A suggested command repeats `given` and `options`."""
    inputs, roles = settings.inputs(), settings.roles()
    names = {role: name_of(reference) for role, reference in inputs.items()}
    recipes = {role: cache.recipe(name) for role, name in names.items() if "@" in name or name in cache.current}
    for role, recipe in recipes.items():
        _check_layout(head, role, roles[role], recipe)
        _check_code(cache, role, inputs[role], recipe)
    leaders = {role: recipes[leader] for role in inputs if (leader := roles[role].follows) in recipes}
    matching = [role for role in recipes if role not in leaders or recipes[role].has_backbone_of(leaders[role])]
    unusable = {role: name.partition("@")[0] for role, name in inputs.items() if role not in matching}
    if not unusable:
        return recipes

    lacking = [f"{s} that matches {leaders[role].name}" if role in leaders else s for role, s in unusable.items()]
    stages = ", ".join(cache.stages) or "none"
    message = f"{head} needs what {cache.store.root} lacks: {', '.join(dict.fromkeys(lacking))} (it has: {stages})."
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


def _first_in(cache: Reader, stages: Iterable[str]) -> str | None:
    return next((stage for stage in stages if stage in cache.current), None)


def _check_code(cache: Reader, role: str, reference: str, recipe: Recipe) -> None:
    """Refuses features whose stage file has been edited since, unless the user named their recipe by its key."""
    path = Path(reference if is_file_reference(reference) else recipe.locations.get(CODE, ""))
    if "@" not in name_of(reference) and path.is_file() and digest_file(path) != recipe.files.get(CODE):
        raise NotExtractedError(
            f"{recipe.name} was not made by {path} as it is now. Run: {cache.extract_command([str(path)])}"
            f"\nOr keep the old features with --set {role}={recipe.name}."
        )


def _check_layout(head: str, role: str, mark: Input, recipe: Recipe) -> None:
    column = recipe.columns["values"]
    if recipe.traits.role == "evaluation noise":
        problem = "its noise is kept for evaluation"
    elif len(column.axes) != mark.axes:
        problem = f"each of its steps has {len(column.axes)} axes {dict(column.axes)}, and {mark.axes} are needed"
    elif mark.rate_hz not in (None, recipe.rate_hz):
        problem = f"it has {recipe.rate_hz or 0:g} steps a second, and {mark.rate_hz:g} are needed"
    else:
        return
    raise InputError(f"{recipe.name} cannot be the '{role}' of {head}: {problem}. Choose another with --set {role}=.")


def follower_command(cache: Reader, stages: Iterable[str], leaders: Mapping[str, Recipe], *options: str) -> str:
    """The command that extracts these stages, each of those in `leaders` with its leader's backbone."""
    backbones = {stage: leader.locations | leader.backbone_settings for stage, leader in leaders.items()}
    settings = {f"{stage}.{key}": value for stage, own in backbones.items() for key, value in own.items()}
    return cache.extract_command(stages, *as_options(settings), *options)
