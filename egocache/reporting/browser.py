"""The data behind the page's clip browser, within limits that keep the file small at any size of cache."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile
from typing import Any

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.upkeep.status import Status
from egocache.reporting.clips import Presence, spread, texts_of
from egocache.reporting.pictures import Sample, take_samples
from egocache.reporting.runs import RunView
from egocache.support.errors import EgocacheError
from egocache.support.terminal import progress

MOST_CLIPS = 1000
MOST_UTTERANCES = 100_000
MOST_SAMPLES = 600
MOST_SAMPLES_FROM_ANY_FRAME = 200  # more are taken near keyframes, since decoding is most of a report's time
_MOST_DECODED_FRAMES = 3  # from a keyframe to such a sample
_MOST_SAMPLES_PER_CLIP = 4
_MOST_CHARACTERS = 500  # of one utterance
_DECODERS = 4

Wanted = Mapping[str, Sequence[Sequence[Span]]]  # by clip, as `take_samples` takes them


@dataclass(frozen=True)
class Mistake:
    clip: str
    span: Span
    label: int | None
    score: float
    text: str
    face_share: float | None  # of its frames, those with the speaker in view; None if the clip has no video
    sample: Sample | None
    link: str  # to the utterance in the browser; empty if its clip is not there


@dataclass
class Browser:
    cache: Cache
    status: Status
    views: Sequence[RunView]
    faces: bool
    clips: list[dict[str, Any]] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)  # of each clip in `clips`
    mistakes: list[list[Mistake]] = field(default_factory=list)  # for each run
    unreadable: dict[str, str] = field(default_factory=dict)  # clip -> why it has no pictures
    face_frames: int = 0  # in which a known speaker talks, in every clip of the cache
    missing_face_frames: int = 0
    samples: int = 0

    def gather(self) -> None:
        cache = self.cache
        recipes = [cache.recipe(stage) for stage in cache.stages]
        problems: dict[str, list[tuple[str, str, str]]] = {}
        for recipe in filter(lambda recipe: recipe.current, self.status.recipes):
            for problem in recipe.problems:
                problems.setdefault(problem.clip, []).append((recipe.stage, problem.condition, problem.reason))
        mistaken = [example.clip for view in self.views for example, _ in view.mistakes]
        broken = [clip for clip, found in problems.items() if any(condition != "absent" for _, condition, _ in found)]
        shown = _choose_clips(cache, [*mistaken, *broken])
        scores = [{e[:2]: s for e, s in zip(v.examples, v.scores.round(4).tolist(), strict=True)} for v in self.views]

        wanted = {}
        per_clip = min(max(MOST_SAMPLES // max(len(shown), 1), 1), _MOST_SAMPLES_PER_CLIP)
        for clip in map(cache.clip, cache.catalog.clips):
            presence = Presence.of(cache, clip)
            self.face_frames += presence.frames
            self.missing_face_frames += presence.missing_frames
            if clip.id in shown:
                self.positions[clip.id] = len(self.clips)
                described = self._describe(clip.id, presence, texts_of(cache, recipes, clip), scores)
                self.clips.append(described | {"problems": problems.get(clip.id, []), "samples": []})
                if candidates := _candidates(presence, per_clip):
                    wanted[clip.id] = candidates

        wanted = dict(spread(list(wanted.items()), MOST_SAMPLES))
        count = sum(map(len, wanted.values()))
        self._take(recipes, wanted, _MOST_DECODED_FRAMES if count > MOST_SAMPLES_FROM_ANY_FRAME else math.inf)
        self.mistakes = [self._mistakes_of(view, recipes) for view in self.views]

    def _describe(
        self,
        clip_id: str,
        presence: Presence,
        texts: Mapping[Span, str],
        scores: Sequence[Mapping[tuple[str, Span], float]],
    ) -> dict[str, Any]:
        clip = self.cache.clip(clip_id)
        utterances = self.cache.catalog.utterances[clip_id][:MOST_UTTERANCES]
        return {
            "id": clip.id,
            "split": clip.split,
            "wearer": clip.wearer,
            "detected": bool(clip.detected),
            "missing": presence.missing_frames / presence.frames if presence.frames else None,
            "faces": list(presence.stretches_ms.items()),
            "rows": [  # for `toUtterance` in report.js; names would double the file's size
                (
                    *(*span, label, _shortened(texts[span])),
                    round(100 * presence.shares[span]) if span in presence.shares else None,
                    *(run.get((clip_id, span)) for run in scores),
                )
                for span, _, label in utterances
            ],
        }

    def _mistakes_of(self, view: RunView, current: Sequence[Recipe]) -> list[Mistake]:
        """Pictures come from the run's own recipes, which need not be the current ones."""
        wanted: dict[str, list[list[Span]]] = {}
        for (clip, span, _), _ in view.mistakes:
            wanted.setdefault(clip, []).append([span])
        recipes = list(view.run.scoring_recipes.values())
        samples = self._take(recipes, wanted, math.inf)
        clips = {clip: self.cache.clip(clip) for clip in wanted}
        texts = {name: texts_of(self.cache, [*current, *recipes], clip) for name, clip in clips.items()}
        shares = {name: Presence.of(self.cache, clip).shares for name, clip in clips.items()}
        mistakes = []
        for (clip, span, label), score in view.mistakes:
            link = f"#clip-{self.positions[clip]}-{list(texts[clip]).index(span)}" if clip in self.positions else ""
            text, sample = _shortened(texts[clip][span]), samples.get(clip, {}).get(span)
            mistakes.append(Mistake(clip, span, label, score, text, shares[clip].get(span), sample, link))
        return mistakes

    def _take(self, recipes: Sequence[Recipe], wanted: Wanted, most_decoded: float) -> dict[str, dict[Span, Sample]]:
        """Takes pictures, and adds them to their clips. A video that is gone or damaged costs only its own."""

        def take(clip: str) -> dict[Span, Sample]:
            try:
                return take_samples(self.cache, recipes, self.cache.clip(clip), wanted[clip], most_decoded)
            except EgocacheError as error:
                self.unreadable[clip] = str(error)
                return {}

        if not self.faces:
            return {}
        samples = {}
        with ThreadPoolExecutor(_DECODERS) as pool, progress("Taking pictures", len(wanted), "clips") as advance:
            for clip, taken in zip(wanted, pool.map(take, wanted), strict=True):
                samples[clip] = taken
                self.samples += len(taken)
                if clip in self.positions:
                    self._add_samples(clip, taken)
                advance(1)
        return samples

    def _add_samples(self, clip: str, taken: Mapping[Span, Sample]) -> None:
        """A picture replaces an earlier one of its utterance, so that a mistake's is the one on its card."""
        rows = {utterance.span: row for row, utterance in enumerate(self.cache.catalog.utterances[clip])}
        described = self.clips[self.positions[clip]]
        added = [{"row": rows.get(span), **vars(sample)} for span, sample in taken.items()]
        replaced = {rows[span] for span in taken if span in rows}
        kept = [sample for sample in described["samples"] if sample["row"] not in replaced]
        described["samples"] = sorted([*kept, *added], key=lambda sample: sample["time_s"])


def _candidates(presence: Presence, count: int) -> list[list[Span]]:
    """For each of up to `count` pictures, the spans that it may come from, the most wanted first.

    Each picture has its own part of the utterances. Last comes the whole part, with its pauses, where a face was
    not encoded.
    """
    spans = sorted((span for span, share in presence.shares.items() if share), key=lambda span: span.start_ms)
    count = min(count, len(spans))
    if not count:
        return []
    parts = [spans[start:stop] for start, stop in pairwise(len(spans) * part // count for part in range(count + 1))]
    return [
        [*part[len(part) // 2 :], *part[: len(part) // 2], Span(part[0].speaker, part[0].start_ms, part[-1].end_ms)]
        for part in parts
    ]


def _choose_clips(cache: Cache, first: Sequence[str]) -> set[str]:
    """All, if they fit; else `first`, and then others from across the whole cache."""
    utterances = cache.catalog.utterances
    fitting = len(utterances) * MOST_UTTERANCES // max(sum(map(len, utterances.values())), 1)
    candidates = list(dict.fromkeys([*first, *spread(list(utterances), min(max(fitting, 1), MOST_CLIPS))]))
    totals = accumulate(min(len(utterances[clip]), MOST_UTTERANCES) for clip in candidates[:MOST_CLIPS])
    return set(candidates[: len(list(takewhile(lambda total: total <= MOST_UTTERANCES, totals)))])


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
