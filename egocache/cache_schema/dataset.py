"""Cached features as a torch Dataset."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, utterance_id
from egocache.cache_schema.batch import Batch, Stream
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.timing import frames_of
from egocache.cache_schema.turns import TURNS, Turns
from egocache.cache_schema.views import Features, View
from egocache.support.errors import InputError
from egocache.support.settings import suggest

__all__ = ["Batch", "Example", "Stream", "UtteranceDataset", "collate", "select"]


class Example(NamedTuple):
    """One utterance to train on or to score."""

    clip: str
    span: Span
    label: int | None

    @property
    def id(self) -> str:
        return utterance_id(self.clip, self.span)

    @property
    def frames(self) -> range:
        return frames_of(self.span.start_ms, self.span.end_ms)


class Item(NamedTuple):
    example: Example
    features: dict[str, Features]


def select(cache: Reader, split: str | None, *, labelled: bool, unknown_speakers: bool) -> list[Example]:
    """The utterances of a split that others than the wearer speak. Having none is an error."""
    clips = cache.catalog.clips.values()
    examples = [
        Example(clip.id, span, label)
        for clip in clips
        if split in (None, clip.split)
        for span, _, label in cache.catalog.utterances[clip.id]
        if span.speaker != clip.wearer
        and (label is not None or not labelled)
        and (span.speaker != UNKNOWN_SPEAKER or unknown_speakers)
    ]
    if not examples:
        splits = ", ".join(sorted({repr(clip.split) for clip in clips})) or "none"
        kind = "labelled utterances" if labelled else "utterances"
        place = f" in split {split!r}" if split else ""
        raise InputError(
            f"{cache.store.root} has no {kind}{place} (its splits: {splits}). "
            "Check the dataset's splits and labels, and ingest it again."
        )
    return examples


class UtteranceDataset(torch.utils.data.Dataset[Item]):
    """Utterances with their features and labels. It keeps no file open, so DataLoader workers may fork or spawn."""

    def __init__(
        self,
        cache: Reader,
        recipes: Mapping[str, Recipe],
        examples: list[Example],
        skip_incomplete: bool = False,
        fix: str | None = None,
        views: Mapping[str, View] | None = None,
        turns: int = 0,
    ) -> None:
        """`fix` is the command to suggest if features are incomplete."""
        if turns < 0:
            raise InputError(f"turns={turns}: give the number of utterances to look back over, or 0 for none.")
        cache.refuse_changed_files()  # it may have been open for long
        self.cache = cache
        self.recipes = dict(recipes)
        self.views = {name: (views or {}).get(name, View()) for name in recipes}
        self.turns = turns
        for name, recipe in recipes.items():
            self.views[name].check(recipe, for_batches=True)
        clips = list(dict.fromkeys(example.clip for example in examples))
        spans = {clip: [span for span, *_ in cache.catalog.utterances[clip]] for clip in clips if turns}
        self._turns = {clip: Turns(own, cache.catalog.clips[clip].wearer) for clip, own in spans.items()}
        complete = set(cache.complete_clips(recipes.values(), clips, skip_incomplete, fix))
        self.skipped_clips = sorted(set(clips) - complete)
        self.examples = [example for example in examples if example.clip in complete]
        for clip in self.clips:  # checksums are verified here, once, and not in every worker
            for recipe in recipes.values():
                cache.entry(recipe, clip)

    @property
    def clips(self) -> list[str]:
        return list(dict.fromkeys(example.clip for example in self.examples))

    def subset(self, examples: Iterable[Example]) -> Self:
        """The same streams, for these examples only."""
        subset = copy.copy(self)
        subset.examples = list(examples)
        return subset

    def reading(self, names: Iterable[str]) -> Self:
        """The same examples, with these streams only."""
        narrower = copy.copy(self)
        narrower.recipes = {name: self.recipes[name] for name in names}
        return narrower

    def read(self, name: str, example: Example) -> Features:
        if name not in self.recipes:
            raise InputError(f"There is no input '{name}'. {suggest(name, self.recipes)}")
        return self.views[name].read(self.cache.entry(self.recipes[name], example.clip), example.span)

    def missing_shares(self, name: str) -> np.ndarray:
        """For each example, the share of a stream's steps that are not present. Reads no values."""
        shares = []
        for clip, span, _ in self.examples:
            entry = self.cache.entry(self.recipes[name], clip)
            rows = entry.rows_of(span)
            shares.append(1 - entry.present_count(rows) / max(len(rows), 1))
        return np.array(shares)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Item:
        example = self.examples[index]
        features = {name: self.read(name, example) for name in self.recipes}
        # One place on the person axis is one person in every stream, though a face may be in view without its body.
        people = tuple(dict.fromkeys(person for each in features.values() for person in each.people))
        if people:
            features = {name: each.among(people) for name, each in features.items()}
        if self.turns:
            features[TURNS] = self._turns[example.clip].before(example.span, self.turns)
        return Item(example, features)

    def collate(self, items: Sequence[Item]) -> Batch:
        """Pass this as a DataLoader's `collate_fn`."""
        return collate(items, self.views)


def collate(items: Sequence[Item], views: Mapping[str, View] | None = None) -> Batch:
    examples = [item.example for item in items]
    frames = [example.frames for example in examples]
    lengths = torch.tensor([len(span) for span in frames])
    streams = {}
    for name in items[0].features:
        view = (views or {}).get(name, View())
        has_context = name == TURNS or view.window_s is not None
        streams[name] = Stream.of([item.features[name] for item in items], frames, view.extras, has_context)
    return Batch(
        ids=[example.id for example in examples],
        labels=torch.tensor([np.nan if label is None else float(label) for *_, label in examples]),
        frames=torch.arange(int(lengths.max())) < lengths[:, None],
        streams=streams,
    )
