"""The cache as users open it. Reading needs no media, weights or network, takes no lock and writes nothing."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from egocache.cache_schema.annotations import Span, utterance_id
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.views import Features, View
from egocache.support.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from egocache.cache_schema.dataset import UtteranceDataset


class Cache(Reader):
    """A cache as it was when opened. Later ingests and choices of recipe do not change it."""

    @cached_property
    def utterances(self) -> "pd.DataFrame":
        """One row per utterance. `label` is missing on those that are context only."""
        import pandas as pd  # slow to import, and most commands do without it

        rows = []
        for clip in self.catalog.clips.values():
            for span, text, label in self.catalog.utterances[clip.id]:
                place = utterance_id(clip.id, span), clip.id, span.speaker, span.start_ms / 1000, span.end_ms / 1000
                rows.append((*place, label, clip.split, clip.group, text, span.speaker == clip.wearer))
        names = ["id", "clip", "speaker", "start", "end", "label", "split", "group", "text", "by_wearer"]
        return pd.DataFrame(rows, columns=names).astype({"label": "Int8"})

    def read(self, stage: str, utterance_id: str, view: View | None = None) -> Features:
        """One stage's features for one utterance.

        `stage` is a name, for its current recipe, or `name@key` or `name@setting=value` for a particular one.
        """
        if utterance_id not in self._spans:
            raise InputError(f"{self.store.root} has no utterance '{utterance_id}'. See `cache.utterances.id`.")
        recipe, (clip_id, span) = self.recipe(stage), self._spans[utterance_id]
        return view.read(self.entry(recipe, clip_id), span) if view else self.features(recipe, clip_id, span)

    def dataset(
        self,
        stages: Sequence[str],
        split: str | None = None,
        *,
        view: View | Mapping[str, View] | None = None,
        turns: int = 0,
        labelled: bool = True,
        unknown_speakers: bool = False,
        skip_incomplete: bool = False,
    ) -> "UtteranceDataset":
        """A torch Dataset of the utterances that others than the wearer speak, with a `collate` function.

        Args:
            stages: what to read, named as in `read`.
            split: None means every split.
            view: how to read them: one for all, or one for each of some stages.
            turns: add a stream of this name, with up to this many of the latest utterances' times and speakers.
            labelled: only utterances that have a label.
            unknown_speakers: keep speaker "-1", who never has a face and is nearly always negative.
            skip_incomplete: leave out clips whose features are absent, stale or failed, instead of raising.
        """
        from egocache.cache_schema.dataset import UtteranceDataset, select  # imports torch

        names = [stages] if isinstance(stages, str) else stages
        examples = select(self, split, labelled=labelled, unknown_speakers=unknown_speakers)
        views = dict.fromkeys(names, view) if isinstance(view, View) else view or {}
        if strays := sorted(views.keys() - set(names)):
            raise InputError(f"There is a view for '{strays[0]}', which is not among the stages: {', '.join(names)}.")
        recipes = {name: self.recipe(name) for name in names}
        return UtteranceDataset(self, recipes, examples, skip_incomplete, views=views, turns=turns)

    @cached_property
    def _spans(self) -> dict[str, tuple[str, Span]]:
        by_clip = self.catalog.utterances
        return {utterance_id(clip, span): (clip, span) for clip in by_clip for span, _, _ in by_clip[clip]}
