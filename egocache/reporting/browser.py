"""The data behind the page's clip browser, within limits that keep the file small at any size of cache."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.recipe import Recipe
from egocache.reporting.clips import Presence, spread, texts_of
from egocache.reporting.pictures import Sample, take_samples
from egocache.reporting.runs import RunView
from egocache.support.errors import EgocacheError
from egocache.support.terminal import progress

MOST_CLIPS = 1000
MOST_UTTERANCES = 100_000
MOST_SAMPLES = 600
_MOST_SAMPLES_PER_CLIP = 4
_MOST_CHARACTERS = 500  # of one utterance
_DECODERS = 4


@dataclass(frozen=True)
class Mistake:
    clip: str
    span: Span
    label: int | None
    score: float
    text: str
    sample: Sample | None
    link: str  # to the utterance in the browser; empty if its clip is not there


@dataclass
class Browser:
    cache: Cache
    views: Sequence[RunView]
    faces: bool
    clips: list[dict[str, Any]] = field(default_factory=list)
    mistakes: list[list[Mistake]] = field(default_factory=list)  # for each run
    unreadable: dict[str, str] = field(default_factory=dict)  # clip -> why it has no pictures
    face_frames: int = 0  # in which a known speaker talks, in every clip of the cache
    missing_face_frames: int = 0
    samples: int = 0

    def gather(self) -> None:
        cache = self.cache
        recipes = [cache.recipe(stage) for stage in cache.stages]
        mistaken = [example.clip for view in self.views for example, _ in view.mistakes]
        shown = _choose_clips(cache, mistaken)
        scores = [{e[:2]: s for e, s in zip(v.examples, v.scores.round(4).tolist(), strict=True)} for v in self.views]

        wanted = {}
        per_clip = min(max(MOST_SAMPLES // max(len(shown), 1), 1), _MOST_SAMPLES_PER_CLIP)
        for clip in map(cache.clip, cache.catalog.clips):
            presence = Presence.of(cache, clip)
            self.face_frames += presence.frames
            self.missing_face_frames += presence.missing_frames
            if clip.id in shown:
                self.clips.append(self._describe(clip.id, presence, texts_of(cache, recipes, clip), scores))
                if in_view := [span for span, share in presence.shares.items() if share]:
                    wanted[clip.id] = spread(in_view, per_clip)

        samples = self._take(recipes, dict(spread(list(wanted.items()), MOST_SAMPLES)))
        for each in self.clips:
            taken = samples.get(each["id"], {})
            rows = enumerate(cache.catalog.utterances[each["id"]])
            each["samples"] = [{"row": row, **vars(taken[u.span])} for row, u in rows if u.span in taken]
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
        wanted: dict[str, list[Span]] = {}
        for (clip, span, _), _ in view.mistakes:
            wanted.setdefault(clip, []).append(span)
        recipes = list(view.run.scoring_recipes.values())
        samples = self._take(recipes, wanted)
        positions = {each["id"]: position for position, each in enumerate(self.clips)}
        mistakes = []
        for (clip, span, label), score in view.mistakes:
            texts = texts_of(self.cache, [*current, *recipes], self.cache.clip(clip))
            link = f"#clip-{positions[clip]}-{list(texts).index(span)}" if clip in positions else ""
            sample = samples.get(clip, {}).get(span)
            mistakes.append(Mistake(clip, span, label, score, _shortened(texts[span]), sample, link))
        return mistakes

    def _take(self, recipes: Sequence[Recipe], wanted: Mapping[str, Sequence[Span]]) -> dict[str, dict[Span, Sample]]:
        """A video that is gone or damaged costs its pictures, and not the report."""

        def take(clip: str) -> dict[Span, Sample]:
            try:
                return take_samples(self.cache, recipes, self.cache.clip(clip), wanted[clip])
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
                advance(1)
        return samples


def _choose_clips(cache: Cache, first: Sequence[str]) -> set[str]:
    """All, if they fit; else `first`, and then others from across the whole cache."""
    utterances = cache.catalog.utterances
    fitting = len(utterances) * MOST_UTTERANCES // max(sum(map(len, utterances.values())), 1)
    candidates = list(dict.fromkeys([*first, *spread(list(utterances), min(max(fitting, 1), MOST_CLIPS))]))
    totals = accumulate(min(len(utterances[clip]), MOST_UTTERANCES) for clip in candidates[:MOST_CLIPS])
    return set(candidates[: len(list(takewhile(lambda total: total <= MOST_UTTERANCES, totals)))])


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
