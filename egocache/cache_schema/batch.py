"""Padded, masked batches of features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.sealed import Array
from egocache.cache_schema.timing import frame_at
from egocache.cache_schema.views import Features
from egocache.support.settings import suggest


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
        size = np.max([each.present.shape for each in features], axis=0).clip(min=1).tolist()

        def padded(arrays: Sequence[Array], dtype: torch.dtype) -> Tensor:
            result = torch.zeros(len(arrays), *size, *arrays[0].shape[len(size) :], dtype=dtype)
            for row, array in zip(result, arrays, strict=True):  # torch converts float16 far faster than NumPy
                row[tuple(map(slice, array.shape[: len(size)]))] = torch.from_numpy(array)
            return result

        present, valid = np.zeros((2, len(features), *size), dtype=bool)
        frame = np.zeros(valid.shape, dtype=np.int64)
        for row, (each, span) in enumerate(zip(features, frames, strict=True)):
            place = tuple(map(slice, each.present.shape))
            present[row][place], valid[row][place] = each.present, True
            frame[row][place] = np.minimum(frame_at(each.times) - span.start, len(span) - 1)
        return cls(
            padded([each.values for each in features], torch.float32),
            torch.from_numpy(present),
            torch.from_numpy(valid),
            torch.from_numpy(frame if has_context else frame.clip(min=0)),
            extras={name: padded([each.extras[name] for each in features], torch.float32) for name in extras},
        )

    def masked(self, keep: Tensor) -> "Stream":
        """As if the steps outside `keep`, which broadcasts to `present`, were missing."""
        present = self.present & keep

        def zeroed(values: Tensor) -> Tensor:
            return values * present.reshape(*present.shape, *[1] * (values.ndim - present.ndim))

        extras = {name: zeroed(column) for name, column in self.extras.items()}
        return replace(self, values=zeroed(self.values), present=present, extras=extras)

    def to(self, device: torch.device) -> "Stream":
        parts = (part.to(device, non_blocking=True) for part in (self.values, self.present, self.valid, self.frame))
        values, present, valid, frame = parts
        return Stream(values, present, valid, frame, {name: extra.to(device) for name, extra in self.extras.items()})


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
        return replace(self, labels=self.labels.to(device), frames=self.frames.to(device), streams=streams)
