"""One stage at work on one clip."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Entry, EntryWriter
from egocache.pipeline.extraction.worker import LoadedStage
from egocache.pipeline.stage.clip_data import ClipData


@dataclass
class Task:
    """What a pass needs to run one stage on one clip, and where it writes the result."""

    loaded: LoadedStage
    clip: ClipData
    upstream: Mapping[str, Entry]  # committed entries; an upstream stage in the same pass is not among them
    path: Path  # where the entry is built
    on_progress: Callable[[float], None]  # takes a share of this task
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0  # spent in the stage's own code
    writer: EntryWriter = field(init=False)

    def start(self, tracks: list[Span] | list[str]) -> None:
        """Open the entry. `tracks` are the utterances or people that its steps will belong to."""
        self.writer = EntryWriter(self.path, self.loaded.recipe, tracks)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started_s = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started_s
