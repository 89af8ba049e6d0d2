"""Padded, masked batches of features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.timing import frame_at
from egocache.cache_schema.views import Features
from egocache.support.arrays import Array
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
