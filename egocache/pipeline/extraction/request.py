"""What an extraction is asked for. `extract`, `extract --dry-run` and `predict` each hand one to the `Planner`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from egocache.cache_schema.recipe import Recipe
from egocache.support.markers import Marker
from egocache.support.settings import StageSettings


@dataclass(frozen=True)
class RequestedStage:
    """A stage that the user named, or that a head reads. Only a head's inputs set more than `reference`."""

    reference: str  # a name, `name@key` for a recipe that the cache has, or the path of a Python file
    fallback: str | None = None  # the stage to take if this one's weights cannot be had
    is_optional: bool = False  # it is left out if it needs media and no clip has any
    is_training_only: bool = False  # only the head's training reads it
    context_s: float = 0  # the window that the head reads, which the stage must cover


@dataclass(frozen=True)
class Request:
    stages: Sequence[RequestedStage] = ()
    recipes: Sequence[Recipe] = ()  # to be computed just as they are, such as a run's
    settings: StageSettings = field(default_factory=dict)
    marked: Sequence[type[Marker]] = ()  # markers, such as `Exact`, whose values replace the stages' defaults
    needs_utterances: bool = False  # even if no stage reads them, as for a head that reads only turn-taking
    splits: Sequence[str] = ()  # none means all
    clip_ids: Sequence[str] = ()  # none means all
