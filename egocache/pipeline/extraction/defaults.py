"""Defaults for the settings that the user leaves open, chosen so that an upgrade recomputes nothing.

A stage's default gives way to a value that the cache already holds, if that is a former default or a more exact one.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from egocache.cache_schema.recipe import Recipe
from egocache.support.markers import Earlier, Exact, FormerDefault, FullPrecision
from egocache.support.settings import Settings


def recipe_settings(settings: Settings) -> dict[str, object]:
    """The settings as a recipe has them: without those that are at their `Earlier` value."""
    earlier = Earlier.values_in(type(settings)).items()
    return {key: value for key, value in settings.model_dump(mode="json").items() if (key, value) not in earlier}


def kept_values(
    name: str, kind: type[Settings], given: Mapping[str, object], stored: Sequence[Recipe]
) -> dict[str, object]:
    """The values from a stage's stored recipes that replace its defaults.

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
        asked = wanted | {key: anchored(wanted.get(key)) for key in recipe.locations}
        return {key: value for key, value in values if key in wanted and value != asked[key]}

    candidates = [differences(recipe) for recipe in stored]
    for allowed in former, former + more_exact:
        for candidate in candidates:
            if all(item in allowed for item in candidate.items()) and not candidate.keys() & given.keys():
                return candidate
    return {key: value for key, value in candidates[0].items() if (key, value) in former and key not in given}


def anchored(location: object) -> object:
    """A local path is made absolute, so that workers and later commands find it from anywhere."""
    if location and isinstance(location, str) and (path := Path(location).expanduser()).exists():
        return str(path.absolute())
    return location
