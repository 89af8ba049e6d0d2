"""Batches of utterances of similar length, so that little is spent on padding."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads.batching.in_memory import InMemory
from egocache.heads.head import POOL_BATCHES
from egocache.support.prefetch import prefetched

_MAX_PADDED_FRAMES = 8192  # long utterances get smaller batches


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
