"""The data behind the page's clips and mistakes, within limits that keep the file small at any size of cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Example
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.upkeep.status import status
from egocache.heads.runs.run import Run
from egocache.heads.scoring.scored_split import ScoredSplit
from egocache.reporting.clips import Presence, Sample, take_samples, texts_of
from egocache.support.errors import EgocacheError
from egocache.support.terminal import progress

MOST_CLIPS = 1000
MOST_UTTERANCES = 100_000
MOST_SAMPLES = 600
MOST_SAMPLES_FROM_ANY_FRAME = 200  # more are taken near keyframes, since decoding is most of a report's time
_MOST_SLOW_CLIPS = 50  # of those that then have no picture, this many are decoded further
_MOST_SAMPLES_PER_CLIP = 4
_MOST_CHARACTERS = 500  # of one utterance
_MISTAKES_PER_LABEL = 4
_DECODERS = 4

Wanted = Mapping[str, Sequence[Sequence[Span]]]  # by clip, as `take_samples` takes them


class Browser:
    """Each clip's timeline and each run's worst mistakes. They have no pictures until `take_pictures` is called."""

    def __init__(self, cache: Cache, scored: Sequence[ScoredSplit]) -> None:
        self.cache, self.status = cache, status(cache)
        self.recipes = [cache.recipe(stage) for stage in cache.stages]
        self.mistakes = [_worst_mistakes(each) for each in scored]
        self.problems: dict[str, list[tuple[str, str, str]]] = defaultdict(list)  # stage, condition and reason
        for recipe in filter(lambda recipe: recipe.current, self.status.recipes):
            for problem in recipe.problems:
                self.problems[problem.clip].append((recipe.stage, problem.condition, problem.reason))
        self.presence = {clip: Presence.of(cache, cache.clip(clip)) for clip in cache.catalog.clips}
        self.texts = {clip: self._texts(clip) for clip in self._choose_clips()}
        self.positions = {clip: position for position, clip in enumerate(self.texts)}  # of those that are shown
        self.samples: dict[str, dict[Span, Sample]] = defaultdict(dict)  # by clip
        self.mistake_samples: dict[int, dict[str, dict[Span, Sample]]] = {}  # by run and clip
        self.unreadable: dict[str, str] = {}  # clip -> why it has no pictures
        self._scores = [dict(zip(s.examples, s.utterance_scores.round(4).tolist(), strict=True)) for s in scored]

    def take_pictures(self, runs: Sequence[Run]) -> None:
        clips = _spread([clip for clip in self.positions if any(self.presence[clip].shares.values())], MOST_SAMPLES)
        per_clip = min(MOST_SAMPLES // max(len(clips), 1), _MOST_SAMPLES_PER_CLIP)
        wanted = {clip: _candidates(self.presence[clip], per_clip) for clip in clips}
        is_hurried = sum(map(len, wanted.values())) > MOST_SAMPLES_FROM_ANY_FRAME
        self._take(self.recipes, wanted, near_keyframes=is_hurried)
        if is_hurried:
            lacking = [clip for clip in clips if not self.samples[clip] and clip not in self.unreadable]
            self._take(self.recipes, {clip: wanted[clip][:1] for clip in _spread(lacking, _MOST_SLOW_CLIPS)})
        # A mistake's picture comes from its run's own recipes, which need not be the current ones, if it sees faces.
        for position, (run, mistakes) in enumerate(zip(runs, self.mistakes, strict=True)):
            spans = {clip: [[e.span] for e in mistakes if e.clip == clip] for clip, _, _ in mistakes}
            own = [recipe for recipe in run.scoring_recipes.values() if recipe.tracks == "person"]
            self.mistake_samples[position] = self._take(own or self.recipes, spans)

    def for_script(self, clip_id: str) -> dict[str, Any]:
        """A clip as report.js reads it."""
        clip, presence, texts = self.cache.clip(clip_id), self.presence[clip_id], self.texts[clip_id]
        rows = {span: row for row, span in enumerate(texts)}
        samples = sorted(self.samples[clip_id].items(), key=lambda item: item[1].time_s)
        return {
            "id": clip.id,
            "split": clip.split,
            "wearer": clip.wearer,
            "detected": bool(clip.detected),
            "problems": self.problems[clip_id],
            "unreadable": self.unreadable.get(clip_id),
            "missing": presence.missing_frames / presence.frames if presence.frames else None,
            "faces": list(presence.stretches_ms.items()),
            "samples": [{"row": rows[span], **vars(sample)} for span, sample in samples],
            "rows": [  # for `toUtterance`; names would double the file's size
                (
                    *(*span, label, texts[span]),
                    round(100 * presence.shares[span]) if span in presence.shares else None,
                    *(run.get(Example(clip_id, span, label)) for run in self._scores),
                )
                for span, _, label in self.cache.catalog.utterances[clip_id]
            ],
        }

    def _texts(self, clip: str) -> dict[Span, str]:
        texts = texts_of(self.cache, self.recipes, self.cache.clip(clip)).items()
        return {span: f"{text[:_MOST_CHARACTERS]}…" if text[_MOST_CHARACTERS:] else text for span, text in texts}

    def _choose_clips(self) -> list[str]:
        """All, if they fit. Otherwise those with a mistake's card, then broken ones, then some from everywhere."""
        sizes = {clip: len(self.cache.catalog.utterances[clip]) for clip in self.cache.catalog.clips}
        broken = [clip for clip, found in self.problems.items() if any(kind != "absent" for _, kind, _ in found)]
        fitting = min(len(sizes) * MOST_UTTERANCES // max(sum(sizes.values()), 1), MOST_CLIPS)
        chosen = {example.clip for mistakes in self.mistakes for example in mistakes}
        room = MOST_UTTERANCES - sum(sizes[clip] for clip in chosen)
        for clip in [*broken, *_spread(list(sizes), max(fitting, 1))]:
            if clip not in chosen and len(chosen) < MOST_CLIPS and sizes[clip] <= room:
                chosen.add(clip)
                room -= sizes[clip]
        return [clip for clip in sizes if clip in chosen]

    def _take(
        self, recipes: Sequence[Recipe], wanted: Wanted, near_keyframes: bool = False
    ) -> dict[str, dict[Span, Sample]]:
        """Takes pictures, and adds them to their clips. A video that is gone or damaged costs only its own."""

        def take(clip: str) -> dict[Span, Sample]:
            try:
                return take_samples(self.cache, recipes, self.cache.clip(clip), wanted[clip], near_keyframes)
            except EgocacheError as error:
                self.unreadable[clip] = str(error)
                return {}

        samples = {}
        with ThreadPoolExecutor(_DECODERS) as pool, progress("Taking pictures", len(wanted), "clips") as advance:
            for clip, taken in zip(wanted, pool.map(take, wanted), strict=True):
                samples[clip] = taken
                self.samples[clip] |= taken
                advance(1)
        return samples


def _worst_mistakes(scored: ScoredSplit) -> dict[Example, float]:
    """The most confident false alarms and then the most confident misses, with their scores."""
    labels, scores = scored.labels, scored.utterance_scores
    surest_first = np.argsort(-np.abs(scores - 0.5), kind="stable")
    wrong = surest_first[((scores >= 0.5) != labels)[surest_first]]
    rows = [row for label in (0, 1) for row in wrong[labels[wrong] == label][:_MISTAKES_PER_LABEL]]
    return {scored.examples[row]: float(scores[row]) for row in rows}


def _candidates(presence: Presence, count: int) -> list[list[Span]]:
    """The utterances whose speaker is in view, in up to `count` parts. Each part gives one picture."""
    spans = sorted((span for span, share in presence.shares.items() if share), key=lambda span: span.start_ms)
    bounds = sorted({len(spans) * part // count for part in range(count + 1)})
    return [spans[start:stop] for start, stop in pairwise(bounds)]


def _spread(clips: Sequence[str], most: int) -> list[str]:
    """At most this many of the clips, each from the middle of an equal part of them."""
    count = min(most, len(clips))
    return [clips[int((part + 0.5) * len(clips) / count)] for part in range(count)]
