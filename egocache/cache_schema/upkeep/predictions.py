"""The caches in which `predict` keeps each video's boxes, words and features."""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from egocache.cache_schema.reader import Reader
from egocache.cache_schema.store import size_on_disk, subgroups
from egocache.support.errors import EgocacheError


@dataclass(frozen=True)
class KeptPrediction:
    cache: str
    videos: list[str]  # none if the cache cannot be read
    size_bytes: int


def predictions_root() -> Path:
    """Each folder below it is one video's cache."""
    return user_cache_path("egocache") / "predictions"


def kept_predictions() -> list[KeptPrediction]:
    return [KeptPrediction(str(path), _videos_in(path), size_on_disk(path)) for path in subgroups(predictions_root())]


def _videos_in(cache: Path) -> list[str]:
    try:
        return sorted({clip.media.path for clip in Reader(cache).stored_catalog.clips.values() if clip.media})
    except EgocacheError:
        return []
