"""Cached features as a torch Dataset, and the padded, masked batches that it collates."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Span, utterance_id
from egocache.cache_schema.cache import Cache, Features, describe_gaps
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.timing import frame_at, frames_of
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.terminal import log, some


class Example(NamedTuple):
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


@dataclass(frozen=True)
class Stream:
    """One stage's features for a batch, padded on the right."""

    values: Tensor  # [batch, steps, dim], or [batch, steps, variants, dim]; float32; zeros where not present
    present: Tensor  # [batch, steps]; false on padding, and where there was no face or no sound
    valid: Tensor  # [batch, steps]; false on padding only
    frame: Tensor  # [batch, steps], the utterance's 30 Hz frame in which each step begins, from 0

    def to(self, device: torch.device) -> "Stream":
        return Stream(*(getattr(self, field.name).to(device, non_blocking=True) for field in fields(self)))


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    labels: Tensor  # [batch], float32; NaN where there is none
    frames: Tensor  # [batch, frames]; true on each utterance's 30 Hz frames, false on padding
    streams: dict[str, Stream]

    def __getitem__(self, name: str) -> Stream:
        return self.streams[name]

    def replacing(self, name: str, stream: Stream) -> Self:
        return replace(self, streams={**self.streams, name: stream})

    def to(self, device: torch.device) -> Self:
        streams = {name: stream.to(device) for name, stream in self.streams.items()}
        return replace(self, labels=self.labels.to(device), frames=self.frames.to(device), streams=streams)


def select(cache: Cache, split: str | None, *, labelled: bool, unknown_speakers: bool) -> list[Example]:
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
        raise InputError(
            f"{cache.store.root} has no {'labelled ' * labelled}utterances{f' in split {split!r}' * bool(split)} "
            f"(its splits: {splits}). Check the dataset's splits and labels, and ingest it again."
        )
    return examples


class UtteranceDataset(torch.utils.data.Dataset[Item]):
    """Holds no open file, so DataLoader workers may be forked or spawned."""

    def __init__(
        self,
        cache: Cache,
        recipes: Mapping[str, Recipe],
        examples: list[Example],
        skip_incomplete: bool = False,
        mend: str | None = None,
    ) -> None:
        """`mend` is the command to suggest if features are incomplete."""
        self.cache = cache
        self.recipes = dict(recipes)
        clips = list(dict.fromkeys(example.clip for example in examples))
        gaps = {name: found for name, recipe in recipes.items() if (found := cache.gaps(recipe, clips))}
        left_out = {clip for found in gaps.values() for clip in found}
        self.skipped_clips = sorted(left_out)
        self.examples = [example for example in examples if example.clip not in left_out]
        if gaps and not (skip_incomplete and self.examples):
            problems = " ".join(describe_gaps(recipes[name], found) for name, found in gaps.items())
            mend = mend or cache.extract_command(recipes[name].name for name in gaps)
            alternative = "\nOr leave those clips out with --skip-incomplete." * bool(self.examples)
            raise NotExtractedError(f"{problems}\nRun: {mend}{alternative}")
        if gaps:
            log.warning("Leaving out clips with incomplete features: %s", some(self.skipped_clips))
        for clip in self.clips:  # checksums are verified here, once, and not in every worker
            for recipe in recipes.values():
                cache.entry(recipe, clip)

    @property
    def clips(self) -> list[str]:
        return list(dict.fromkeys(example.clip for example in self.examples))

    def subset(self, examples: Iterable[Example]) -> Self:
        subset = copy.copy(self)
        subset.examples = list(examples)
        return subset

    def reading(self, names: Iterable[str]) -> Self:
        """The same examples, with these streams only."""
        narrower = copy.copy(self)
        narrower.recipes = {name: self.recipes[name] for name in names}
        return narrower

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
        read = self.cache.features
        return Item(example, {name: read(recipe, *example[:2]) for name, recipe in self.recipes.items()})

    @staticmethod
    def collate(items: Sequence[Item]) -> Batch:
        """Pass this as a DataLoader's `collate_fn`."""
        examples = [item.example for item in items]
        frames = [example.frames for example in examples]
        return Batch(
            ids=[example.id for example in examples],
            labels=torch.tensor([np.nan if label is None else float(label) for *_, label in examples]),
            frames=_mask([len(span) for span in frames]),
            streams={name: _pad([item.features[name] for item in items], frames) for name in items[0].features},
        )


def _mask(lengths: list[int]) -> Tensor:
    return torch.arange(max(*lengths, 1)) < torch.tensor(lengths)[:, None]


def _pad(features: list[Features], frames: list[range]) -> Stream:
    valid = _mask([len(feature.times) for feature in features])
    values = torch.zeros(*valid.shape, *features[0].values.shape[1:])
    present = np.zeros(valid.shape, dtype=bool)
    frame = np.zeros(valid.shape, dtype=np.int64)
    for row, (feature, span) in enumerate(zip(features, frames, strict=True)):
        length = len(feature.times)
        values[row, :length] = torch.from_numpy(feature.values)
        present[row, :length] = feature.present
        frame[row, :length] = np.minimum(np.maximum(frame_at(feature.times) - span.start, 0), len(span) - 1)
    return Stream(values, torch.from_numpy(present), valid, torch.from_numpy(frame))
