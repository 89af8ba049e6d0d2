"""The caches in which `predict` keeps each video's boxes, words and features."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path
from rich.filesize import decimal

from egocache.cache_schema.reader import Reader
from egocache.cache_schema.store import Store, size_on_disk, subgroups
from egocache.cache_schema.upkeep.garbage import Garbage, GarbageReport
from egocache.support.errors import EgocacheError, InputError
from egocache.support.terminal import table


@dataclass(frozen=True)
class KeptPrediction:
    cache: str
    videos: list[str]  # none if the cache cannot be read
    size_bytes: int


@dataclass(frozen=True)
class KeptPredictions:
    predictions: list[KeptPrediction]

    def describe(self) -> str:
        if not self.predictions:
            return "`predict` keeps nothing."
        rows = [(", ".join(kept.videos), decimal(kept.size_bytes), kept.cache) for kept in self.predictions]
        advice = "Remove them with: egocache gc --predictions --delete. For one video, add --remove VIDEO."
        return f"{table(('Video', 'Size', 'Its boxes, words and features'), rows)}\n{advice}"


def predictions_root() -> Path:
    """Each folder below it is one video's cache."""
    return user_cache_path("egocache") / "predictions"


def kept_predictions() -> KeptPredictions:
    caches = subgroups(predictions_root())
    return KeptPredictions([KeptPrediction(str(path), _videos_in(path), size_on_disk(path)) for path in caches])


def collect_predictions(remove: bool, videos: Sequence[str] = ()) -> GarbageReport:
    """List what is kept for these videos, or for all, and delete it with `remove`. A cache in use is left alone."""
    wanted = {str(Path(video).expanduser().resolve()) for video in videos}
    chosen = [kept for kept in kept_predictions().predictions if not wanted or wanted & {*kept.videos}]
    if unknown := wanted.difference(*(kept.videos for kept in chosen)):
        raise InputError(f"`predict` keeps nothing for {min(unknown)}. See: egocache status --predictions")
    items = []
    for kept in chosen:
        store = Store(kept.cache)
        if not any(map(store.is_live, subgroups(store.work))):
            items.append(Garbage(kept.cache, f"kept for {', '.join(kept.videos) or 'no video'}", kept.size_bytes))
            if remove:
                shutil.rmtree(kept.cache)
    return GarbageReport(items, sum(item.size_bytes for item in items), remove, len(chosen) - len(items))


def _videos_in(cache: Path) -> list[str]:
    try:
        return sorted({clip.media.path for clip in Reader(cache).stored_catalog.clips.values() if clip.media})
    except EgocacheError:
        return []
