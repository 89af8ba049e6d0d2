"""Batches of utterances of similar length, so that little is spent on padding, from disk or from memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import torch
from torch import Tensor

from egocache.cache_schema.dataset import Batch, Item, Stream, UtteranceDataset, collate, valid_places
from egocache.heads.head import POOL_BATCHES
from egocache.support.hardware import upload
from egocache.support.prefetch import batched, prefetched

_MAX_PADDED_FRAMES = 8192  # long utterances get smaller batches
_CHUNK_UTTERANCES = 32
_SAMPLED_UTTERANCES = 200
_FREE_MEMORY_SHARE = 0.4  # joining the chunks needs as much again, for a moment
_MOST_HOST_BYTES = 2 << 30  # a job's memory limit is often far below the machine's


class InMemory:
    """A dataset in a device's memory, without padding, so that making a batch reads nothing from disk."""

    def __init__(self, data: UtteranceDataset, device: torch.device) -> None:
        self.examples, self._device = data.examples, device
        self._extras = {name: view.extras for name, view in data.views.items()}
        chunks, shapes = defaultdict(list), defaultdict[str, list[tuple[int, ...]]](list)
        for items in batched((data[row] for row in range(len(data))), _CHUNK_UTTERANCES):
            for name, stream in data.collate(items).streams.items():
                is_half = all(item.features[name].values.dtype == np.float16 for item in items)
                values = stream.values.half() if is_half else stream.values
                parts = values, stream.present, stream.frame, *stream.extras.values()
                chunks[name].append([part[stream.valid].to(device) for part in parts])
                shapes[name].extend(item.features[name].present.shape for item in items)
        self._shapes = {name: np.array(each) for name, each in shapes.items()}  # [utterance, 1], or 2 with people
        self._ends = {name: each.prod(axis=1).cumsum() for name, each in self._shapes.items()}
        # A part holds one step of zeros, which stands for padding, and then every utterance's steps.
        self._parts: dict[str, list[Tensor]] = {
            name: [torch.cat([p[0].new_zeros(1, *p[0].shape[1:]), *p]) for p in zip(*chunks.pop(name), strict=True)]
            for name in shapes
        }

    def batch(self, rows: Sequence[int]) -> Batch:
        bare = collate([Item(self.examples[row], {}) for row in rows]).to(self._device)
        return replace(bare, streams={name: self._stream(name, rows) for name in self._parts})

    def _stream(self, name: str, rows: Sequence[int]) -> Stream:
        """Indexes are worked out on the host, so nothing waits for the device."""
        valid = valid_places(self._shapes[name][rows])
        is_step = valid.reshape(len(rows), -1)
        steps_before = self._ends[name][rows] - is_step.sum(axis=1)
        steps = upload((is_step * (steps_before[:, None] + is_step.cumsum(axis=1))).ravel(), self._device)
        values, present, frame, *rest = (p.index_select(0, steps).unflatten(0, valid.shape) for p in self._parts[name])
        extras = dict(zip(self._extras.get(name, ()), rest, strict=True))
        return Stream(values.float(), present, steps.view_as(frame) > 0, frame, extras)


def in_memory_if_small(data: UtteranceDataset, device: torch.device) -> UtteranceDataset | InMemory:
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


def bucket(
    lengths: Sequence[int], batch_size: int, rng: np.random.Generator | None = None, pool_batches: int = POOL_BATCHES
) -> list[list[int]]:
    """Groups the indexes of `lengths` into batches, in order of length.

    With `rng`, the indexes are first dealt into random pools, each pool is sorted, and the batches are shuffled.
    """
    order = list(range(len(lengths))) if rng is None else rng.permutation(len(lengths)).tolist()
    pool_size = len(order) if rng is None else min(batch_size * pool_batches, max(len(order) // 4, batch_size))
    pool_size += -pool_size % batch_size
    batches: list[list[int]] = []
    for start in range(0, len(order), pool_size):
        batches.append([])
        for index in sorted(order[start : start + pool_size], key=lengths.__getitem__):
            size = len(batches[-1])
            if size == batch_size or (size and (size + 1) * lengths[index] > _MAX_PADDED_FRAMES):
                batches.append([])
            batches[-1].append(index)
    return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]


def batches(
    data: UtteranceDataset | InMemory,
    batch_size: int,
    device: torch.device,
    rng: np.random.Generator | None = None,
    pool_batches: int = POOL_BATCHES,
) -> Iterator[Batch]:
    """One pass over the data, on the device. Data that is not in memory is read ahead of the model."""
    buckets = bucket([len(example.frames) for example in data.examples], batch_size, rng, pool_batches)
    if isinstance(data, InMemory):
        return map(data.batch, buckets)
    return prefetched(data.collate([data[index] for index in rows]).to(device) for rows in buckets)
