"""Each clip as the page's script draws it: who spoke when, whose face was in view, and the words."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

import numpy as np

from egocache.cache_schema.annotations import MAX_GAP_S, UNKNOWN_SPEAKER, Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.heads.scoring.scored_split import in_view
from egocache.support.arrays import Array

T = TypeVar("T")

_TIMELINE_STEPS = 2000  # gaps in a face track that are shorter than one of these are not drawn


@dataclass(frozen=True)
class Presence:
    """Whose face is in view in one clip."""

    shares: dict[Span, float]  # of its frames, for each utterance of a known speaker other than the wearer
    stretches_ms: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # by person

    @classmethod
    def of(cls, cache: Cache, clip: Clip) -> "Presence":
        if not clip.media:
            return cls({})
        boxes = read_boxes(cache.store, clip.annotations["faces"])
        by_speaker: dict[str, list[Span]] = {}
        for span, *_ in cache.catalog.utterances[clip.id]:
            if span.speaker not in (clip.wearer, UNKNOWN_SPEAKER):
                by_speaker.setdefault(span.speaker, []).append(span)
        shares = {}
        for speaker, spans in by_speaker.items():
            frames = [np.arange(each.start, each.stop) for each in map(_frames, spans)]
            has_face = in_view(boxes, speaker, np.concatenate(frames))
            for span, part in zip(spans, np.split(has_face, list(accumulate(map(len, frames)))), strict=False):
                shares[span] = float(part.mean())
        tracks_ms = np.split(boxes.time_ms, np.flatnonzero(np.diff(boxes.person)) + 1) if len(boxes) else []
        return cls(shares, dict(zip(boxes.people, map(_stretches_ms, tracks_ms), strict=True)))

    @property
    def frames(self) -> int:
        return sum(len(_frames(span)) for span in self.shares)

    @property
    def missing_frames(self) -> int:
        return sum(round(len(_frames(span)) * (1 - share)) for span, share in self.shares.items())


def _frames(span: Span) -> range:
    return frames_of(span.start_ms, span.end_ms)


def _stretches_ms(times_ms: Array) -> list[tuple[int, int]]:
    gaps = np.flatnonzero(np.diff(times_ms) > max(1000 * MAX_GAP_S + 1, times_ms[-1] / _TIMELINE_STEPS))
    starts_ms, ends_ms = times_ms[np.r_[0, gaps + 1]], times_ms[np.r_[gaps, -1]] + 1000 // GRID_HZ
    return list(zip(starts_ms.tolist(), ends_ms.tolist(), strict=True))


def texts_of(cache: Cache, recipes: Iterable[Recipe], clip: Clip) -> dict[Span, str]:
    """Each utterance's words: those of a stage that transcribes, if one is among the recipes, else the dataset's."""
    texts = {span: text for span, text, _ in cache.catalog.utterances[clip.id]}
    for recipe in in_order(recipes):
        if recipe.traits.role == "words" and standing(cache.store, recipe, clip).group:
            entry = cache.entry(recipe, clip.id)
            steps = entry.read(entry.rows_in_order)
            heard = zip(steps.track, steps.columns["values"].ravel(), strict=True)
            texts |= {span: text for track, text in heard if isinstance(span := entry.tracks[track], Span) and text}
    return texts


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most this many of the items, each from the middle of an equal part of them."""
    count = min(most, len(items))
    return [items[math.floor((part + 0.5) * len(items) / count)] for part in range(count)]
