"""A model's scores for the utterances of one split, and the rows that a metric is computed on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, repeat
from typing import Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Boxes
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.dataset import Example
from egocache.support.arrays import Floats
from egocache.support.errors import InputError

Unit = Literal["utterance", "frame", "face frame"]


class Rows(NamedTuple):
    """All that a metric and its interval need. Each is [row]."""

    labels: npt.NDArray[np.int64]
    scores: Floats
    groups: npt.NDArray[np.int64]  # rows of different groups are independent


@dataclass(frozen=True, kw_only=True)
class ScoredSplit:
    """The scores of a run, a file or an ensemble."""

    cache: Cache
    examples: list[Example]  # clip by clip, with unknown speakers if they were scored
    utterance_scores: Floats  # [example], probabilities
    frame_scores: list[Floats]  # each [frame]
    inputs: dict[str, str]  # the recipe of each role that was read
    remarks: list[str] = field(default_factory=list)  # what a reader of the scores must know

    @cached_property
    def labels(self) -> npt.NDArray[np.int64]:
        return np.array([example.label for example in self.examples])

    def of_known_speakers(self) -> Self:
        """The examples of the headline score."""
        return self.only({example for example in self.examples if example.span.speaker != UNKNOWN_SPEAKER})

    def rows(self, unit: Unit = "utterance", unknown_speakers: bool = False) -> Rows:
        """By default, those of the headline score."""
        owner = np.arange(len(self.examples))  # the example that each row belongs to
        if unit != "utterance":
            owner = owner.repeat([len(example.frames) for example in self.examples])
        if unit == "face frame":  # each has its utterance's score, as in a submission
            owner = owner[self._speaker_in_view]
        scores = np.concatenate(self.frame_scores) if unit == "frame" else self.utterance_scores[owner]
        _, groups = np.unique([self.cache.catalog.clips[e.clip].group for e in self.examples], return_inverse=True)
        kept = np.array([unknown_speakers or e.span.speaker != UNKNOWN_SPEAKER for e in self.examples])[owner]
        return Rows(self.labels[owner][kept], scores[kept], groups[owner][kept])

    def with_boxes(self) -> Iterator[tuple[Example, Boxes]]:
        """Each example with its clip's face boxes. Unlike features, they are the same for every model."""
        for clip, examples in groupby(self.examples, key=lambda example: example.clip):
            yield from zip(examples, repeat(read_boxes(self.cache.store, self.cache.clip(clip).annotations["faces"])))

    def only(self, examples: Collection[Example]) -> Self:
        kept = [position for position, example in enumerate(self.examples) if example in examples]
        return replace(
            self,
            examples=[self.examples[position] for position in kept],
            utterance_scores=self.utterance_scores[kept],
            frame_scores=[self.frame_scores[position] for position in kept],
        )

    @cached_property
    def _speaker_in_view(self) -> npt.NDArray[np.bool_]:
        """[frame], over all the examples."""
        return np.concatenate([in_view(boxes, e.span.speaker, e.frames) for e, boxes in self.with_boxes()])


def on_shared_examples(splits: Sequence[ScoredSplit]) -> list[ScoredSplit]:
    shared = set.intersection(*(set(split.examples) for split in splits))
    if not any(example.span.speaker != UNKNOWN_SPEAKER for example in shared):
        raise InputError("No utterance of a known speaker has a score from every model. Name fewer, or extract more.")
    return [split.only(shared) for split in splits]


def ensemble(members: Sequence[ScoredSplit]) -> ScoredSplit:
    """The mean of the members' probabilities, for the utterances that they all scored."""
    members = on_shared_examples(members)
    frames = zip(*(member.frame_scores for member in members), strict=True)
    roles = dict.fromkeys(role for member in members for role in member.inputs)
    return ScoredSplit(
        cache=members[0].cache,
        examples=members[0].examples,
        utterance_scores=np.mean([member.utterance_scores for member in members], axis=0),
        frame_scores=[np.mean(each, axis=0) for each in frames],
        inputs={role: " and ".join(sorted({m.inputs[role] for m in members if role in m.inputs})) for role in roles},
        remarks=[remark for member in members for remark in member.remarks],
    )


def in_view(boxes: Boxes, person: str, frames: npt.ArrayLike) -> npt.NDArray[np.bool_]:
    """Whether the person has a face box, at each of these frames."""
    return ~np.isnan(boxes.at(person, np.asarray(frames))[:, 0])
