"""A dataset in the training device's memory, without padding, so that making a batch reads nothing from disk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from egocache.cache_schema.dataset import Batch, Stream, UtteranceDataset, valid_places
from egocache.support.hardware import upload

_CHUNK_UTTERANCES = 32
_SAMPLED_UTTERANCES = 200
_FREE_MEMORY_SHARE = 0.4  # joining the chunks needs as much again, for a moment
_MOST_HOST_BYTES = 2 << 30  # a job's memory limit is often far below the machine's


def in_memory_if_small(data: UtteranceDataset, device: torch.device) -> "UtteranceDataset | InMemory":
    """Loads the dataset if it fits. A larger one is read as it is needed. The batches are the same either way."""
    if not len(data):
        return data
    sample = range(0, len(data), len(data) // _SAMPLED_UTTERANCES + 1)
    size_bytes = sum(features.values.nbytes for row in sample for features in data[row].features.values())
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier run left reserved is free
        room_bytes = _FREE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
    else:
        room_bytes = min(_FREE_MEMORY_SHARE * psutil.virtual_memory().available, _MOST_HOST_BYTES)
    if size_bytes * len(data) / len(sample) < room_bytes:
        with suppress(torch.OutOfMemoryError):  # another process may take the room meanwhile
            return InMemory(data, device)
    return data


class InMemory:
    def __init__(self, data: UtteranceDataset, device: torch.device) -> None:
        self.examples, self._device = data.examples, device
        self._ids = [example.id for example in data.examples]
        self._frame_counts = np.array([len(example.frames) for example in data.examples])
        labels = []
        chunks: dict[str, list[_Packed]] = {}
        for start in range(0, len(data), _CHUNK_UTTERANCES):
            items = [data[row] for row in range(start, min(start + _CHUNK_UTTERANCES, len(data)))]
            batch = data.collate(items)
            labels.append(batch.labels)
            for name, stream in batch.streams.items():
                shapes = np.array([item.features[name].present.shape for item in items])
                is_half = all(item.features[name].values.dtype == np.float16 for item in items)
                chunks.setdefault(name, []).append(_Packed.of(stream, shapes, is_half, device))
        self._labels = torch.cat(labels).numpy()
        self._streams = {name: _Packed.joined(chunks.pop(name)) for name in list(chunks)}

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Sequence[int]) -> Batch:
        """Indexes are worked out on the host, so nothing waits for the device."""
        counts = self._frame_counts[rows]
        return Batch(
            ids=[self._ids[row] for row in rows],
            labels=upload(self._labels[rows], self._device),
            frames=upload(np.arange(counts.max()) < counts[:, None], self._device),
            streams={name: packed.take(rows) for name, packed in self._streams.items()},
        )


@dataclass(frozen=True)
class _Packed:
    """One stream's steps, utterance after utterance. Once joined, a first step of zeros stands for padding."""

    parts: list[Tensor]  # values, present, frame, and then the extras; each [step, ...]
    extras: list[str]
    shapes: np.ndarray  # [utterance, 1]: its steps; or [utterance, 2]: its people, and the steps of each
    starts: np.ndarray | None = None

    @classmethod
    def of(cls, stream: Stream, shapes: np.ndarray, is_half: bool, device: torch.device) -> "_Packed":
        values, *rest = (
            p[stream.valid] for p in (stream.values, stream.present, stream.frame, *stream.extras.values())
        )
        parts = [values.half() if is_half else values, *rest]
        return cls([part.to(device) for part in parts], list(stream.extras), shapes)

    @classmethod
    def joined(cls, chunks: Sequence["_Packed"]) -> "_Packed":
        columns = zip(*(chunk.parts for chunk in chunks), strict=True)
        parts = [torch.cat([pieces[0].new_zeros(1, *pieces[0].shape[1:]), *pieces]) for pieces in columns]
        shapes = np.concatenate([chunk.shapes for chunk in chunks])
        counts = shapes.prod(axis=1)
        return cls(parts, chunks[0].extras, shapes, 1 + counts.cumsum() - counts)

    def take(self, rows: Sequence[int]) -> Stream:
        assert self.starts is not None
        valid = valid_places(self.shapes[rows])
        is_step = valid.reshape(len(rows), -1)
        steps = upload(
            (is_step * (self.starts[rows][:, None] + is_step.cumsum(axis=1) - 1)).ravel(), self.parts[0].device
        )
        values, present, frame, *extras = (p.index_select(0, steps).unflatten(0, valid.shape) for p in self.parts)
        return Stream(
            values.float(), present, steps.view_as(frame) > 0, frame, dict(zip(self.extras, extras, strict=True))
        )
