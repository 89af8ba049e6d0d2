"""Cached features as a torch Dataset, and its padded, masked batches."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, utterance_id
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.timing import frame_at, frames_of
from egocache.cache_schema.views import TURNS, Features, Turns, View
from egocache.support.arrays import Array
from egocache.support.errors import InputError
from egocache.support.hardware import upload
from egocache.support.settings import suggest


def valid_places(shapes: Array) -> Array:
    """Where padding is not. `shapes` is [batch, 1] for a mask [batch, steps], or [batch, 2] with a person axis."""
    *people, steps = (np.arange(max(sizes.max(), 1)) < sizes[:, None] for sizes in shapes.T)
    return people[0][:, :, None] & steps[:, None] if people else steps


@dataclass(frozen=True)
class Stream:
    """One stage's features for a batch, padded on the right. `View(people="all")` adds an axis after `batch`."""

    values: Tensor  # [batch, steps, dim], or [batch, steps, variants, dim]; float32; zeros where not present
    present: Tensor  # [batch, steps]; false on padding, and where there was no face or no sound
    valid: Tensor  # [batch, steps]; false on padding only
    frame: Tensor  # [batch, steps], the utterance's 30 Hz frame in which each step begins; negative in context
    extras: dict[str, Tensor] = field(default_factory=dict)  # the view's other columns, float32

    @classmethod
    def of(
        cls, features: Sequence[Features], frames: Sequence[range], extras: Sequence[str], has_context: bool
    ) -> Self:
        shapes = np.array([each.present.shape for each in features])
        valid, counts = valid_places(shapes), shapes.prod(axis=1)

        def padded(arrays: Sequence[Array]) -> Tensor:
            result = np.empty((*valid.shape, *arrays[0].shape[valid.ndim - 1 :]), np.float32)
            result[~valid] = 0
            for row, array, shape in zip(result, arrays, shapes.tolist(), strict=True):
                # torch converts float16 far faster than NumPy, and NumPy slices far faster than torch.
                torch.from_numpy(row[tuple(map(slice, shape))]).copy_(torch.from_numpy(array))
            return torch.from_numpy(result)

        present, frame = np.zeros_like(valid), np.zeros(valid.shape, np.int64)
        present[valid] = np.concatenate([each.present for each in features], axis=None)
        first, stop = np.array([(span.start, span.stop) for span in frames]).repeat(counts, axis=0).T
        frame[valid] = frame_at(np.concatenate([each.times for each in features], axis=None)).clip(max=stop - 1) - first
        return cls(
            padded([each.values for each in features]),
            torch.from_numpy(present),
            torch.from_numpy(valid),
            torch.from_numpy(frame if has_context else frame.clip(min=0)),
            extras={name: padded([each.extras[name] for each in features]) for name in extras},
        )

    def masked(self, keep: Tensor) -> "Stream":
        """As if the steps outside `keep`, which broadcasts to `present`, were missing."""
        present = self.present & keep

        def zeroed(values: Tensor) -> Tensor:
            return values * present.reshape(*present.shape, *[1] * (values.ndim - present.ndim))

        extras = {name: zeroed(column) for name, column in self.extras.items()}
        return replace(self, values=zeroed(self.values), present=present, extras=extras)

    def to(self, device: torch.device) -> "Stream":
        parts = self.values, self.present, self.valid, self.frame
        values, present, valid, frame = (upload(part, device) for part in parts)
        return Stream(values, present, valid, frame, {name: upload(each, device) for name, each in self.extras.items()})


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    labels: Tensor  # [batch], float32; NaN where there is none
    frames: Tensor  # [batch, frames]; true on each utterance's 30 Hz frames, false on padding
    streams: dict[str, Stream]

    def __getitem__(self, name: str) -> Stream:
        if name not in self.streams:
            raise KeyError(f"The batch has no stream '{name}'. {suggest(str(name), self.streams)}")
        return self.streams[name]

    def __contains__(self, name: str) -> bool:
        return name in self.streams

    def replacing(self, name: str, stream: Stream) -> Self:
        return replace(self, streams={**self.streams, name: stream})

    def to(self, device: torch.device) -> Self:
        streams = {name: stream.to(device) for name, stream in self.streams.items()}
        return replace(self, labels=upload(self.labels, device), frames=upload(self.frames, device), streams=streams)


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
