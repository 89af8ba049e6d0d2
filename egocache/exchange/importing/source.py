"""What every kind of imported file gives: a recipe, and each clip's steps."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from egocache.cache_schema.annotations import Facet, Span, Utterance
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Recipe

# An imported entry goes stale with these, as a computed one would.
READS: tuple[Facet, ...] = ("id", "media", "spans")

MAX_STEP_VALUES = 1 << 16


@dataclass(frozen=True)
class ClipSteps:
    tracks: list[Span] | list[str]
    pieces: Iterable[Steps]
    warnings: list[str] = field(default_factory=list)


class UnusableClipError(Exception):
    """The file has features for this clip, but they do not fit it. The other clips are still imported."""


class Source(Protocol):
    recipe: Recipe  # all but the file's own digest and location
    origin: str  # what the features are, in words
    ignored: list[str]  # the file's names that match nothing in the cache

    def read(self, clip: Clip, utterances: list[Utterance]) -> ClipSteps | None:
        """None if the file has nothing for this clip."""
