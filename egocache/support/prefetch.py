"""Runs a generator ahead of its consumer, so that decoding or reading overlaps with computing."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterator[T], size: int) -> Generator[list[T], None, None]:
    while batch := list(islice(items, size)):
        yield batch


def prefetched(items: Generator[T, None, None], ahead: int = 2) -> Iterator[T]:
    """Yields the same items and errors, in order, while a thread makes the next ones. None must not be an item."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()
