"""Markers that give one value of a setting a meaning, as in `Annotated[int, Earlier(1), Exact(1)]`.

A subclass that declares the setting again must repeat its markers, so give a shared setting a type alias.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from egocache.support.settings import Settings


@dataclass(frozen=True)
class Marker:
    value: object

    @classmethod
    def values_in(cls, settings: type[Settings]) -> dict[str, object]:
        """The marked value of each setting that has this kind of marker."""
        fields = settings.model_fields.items()
        return {key: each.value for key, field in fields for each in field.metadata if isinstance(each, cls)}


class FormerDefault(Marker):
    """The setting's default was once this value. A cache that holds features with it goes on using it."""


class Earlier(FormerDefault):
    """The setting was added later, and this value is how the stage behaved without it.

    At this value the setting is left out of the recipe, so features that were stored without it keep their key.
    """


class Exact(Marker):
    """The value that `extract --exact` gives the setting: no thinning, no skipped frames, no int8."""


class FullPrecision(Marker):
    """The value that `extract --float32` gives the setting. At any other, the stage runs in the fastest precision."""


Precision = Annotated[Literal["auto", "float32"], FullPrecision("float32")]
