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

    def _clip_for(self, facet: Facet) -> Clip:
        if facet not in self._recipe.reads:
            raise InputError(f"Stage '{self._recipe.stage}' uses '{facet}'. Add that to its `reads`.")
        return self._clip

    @property
    def is_detected(self) -> bool:
        """For the wording of warnings only: results must not depend on it."""
        return bool(self._clip.detected)

    @property
    def id(self) -> str:
        return self._clip_for("id").id

    @property
    def media(self) -> Media | None:
        return self._clip_for("media").media

    @property
    def wearer(self) -> str:
        return self._clip_for("wearer").wearer

    @property
    def spans(self) -> list[Span]:
        """In order of time."""
        self._clip_for("spans")
        return list(self._texts)

    @property
    def speakers(self) -> list[str]:
        return sorted({span.speaker for span in self.spans})

    @property
    def texts(self) -> dict[Span, str]:
        self._clip_for("text")
        return self._texts

    @property
    def prefers_text(self) -> bool:
        """Whether the given text, such as a corrected transcript, takes the place of recognised words."""
        return self._clip_for("text").prefers_text

    @property
    def faces(self) -> Boxes:
        return read_boxes(self._store, self._clip_for("faces").annotations["faces"])

    @property
    def bodies(self) -> Boxes:
        return read_boxes(self._store, self._clip_for("bodies").annotations["bodies"])
