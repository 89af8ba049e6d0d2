"""A stage's view of a clip. It refuses what the recipe does not declare, so a key cannot miss an input."""

from egocache.cache_schema.annotations import Boxes, Facet, Span, Utterance
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip, Media
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.store import Store
from egocache.support.errors import InputError


class ClipData:
    """The `clip` that a stage's methods are given. Each part can be used only if the stage `reads` it."""

    def __init__(self, store: Store, recipe: Recipe, clip: Clip, utterances: list[Utterance]) -> None:
        self._store, self._recipe, self._clip = store, recipe, clip
        self._texts = {utterance.span: utterance.text for utterance in utterances}

    def _require(self, facet: Facet) -> None:
        if facet not in self._recipe.reads:
            raise InputError(f"Stage '{self._recipe.stage}' uses '{facet}'. Add that to its `reads`.")

    @property
    def is_detected(self) -> bool:
        """For the wording of warnings only: results must not depend on it."""
        return bool(self._clip.detected)

    @property
    def id(self) -> str:
        self._require("id")
        return self._clip.id

    @property
    def media(self) -> Media | None:
        self._require("media")
        return self._clip.media

    @property
    def wearer(self) -> str:
        self._require("wearer")
        return self._clip.wearer

    @property
    def spans(self) -> list[Span]:
        """In order of time."""
        self._require("spans")
        return list(self._texts)

    @property
    def speakers(self) -> list[str]:
        return sorted({span.speaker for span in self.spans})

    @property
    def texts(self) -> dict[Span, str]:
        self._require("text")
        return self._texts

    @property
    def faces(self) -> Boxes:
        self._require("faces")
        return read_boxes(self._store, self._clip.annotations["faces"])

    @property
    def bodies(self) -> Boxes:
        self._require("bodies")
        return read_boxes(self._store, self._clip.annotations["bodies"])
