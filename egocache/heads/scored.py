"""A run applied to one split: the starting point of every kind of evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Boxes
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.dataset import Example, UtteranceDataset, select
from egocache.heads.run import Run
from egocache.heads.scorer import Scorer
from egocache.support.hardware import choose_device
from egocache.support.settings import command
from egocache.support.terminal import log


@dataclass(frozen=True)
class Scored:
    scorer: Scorer
    data: UtteranceDataset  # with unknown speakers
    utterance_scores: npt.NDArray[np.float64]  # probabilities
    frame_scores: list[npt.NDArray[np.float64]]

    @classmethod
    def of(cls, run: Run, cache: Cache, split: str, device: str, *, labelled: bool, skip_incomplete: bool) -> "Scored":
        """Refuses clips that the run was fitted on, unless the training split is what was asked for."""
        scorer = run.load().to(choose_device(device))
        examples = select(cache, split, labelled=labelled, unknown_speakers=True)
        mend = command("extract", "--for", run.path, "--split", split, "--cache", cache.store.root)
        data = UtteranceDataset(cache, run.scoring_recipes, examples, skip_incomplete, mend)
        clips = [cache.clip(clip) for clip in data.clips]
        if split != "train":
            run.seen.refuse_overlap(clips, split)
        sees_faces = any("faces" in recipe.inputs(clips[0].facets) for recipe in data.recipes.values())
        if sees_faces and {clip.media.box_only for clip in clips if clip.media} - set(run.seen.box_only):
            log.warning("Faces are cropped differently in Ego4D and in tables, and this run was trained on the other.")
        logits = scorer.logits(data)
        return cls(
            scorer, data, scorer.probabilities(logits.utterances), list(map(scorer.probabilities, logits.frames))
        )

    @property
    def labels(self) -> npt.NDArray[np.int64]:
        return np.array([example.label for example in self.data.examples])

    @property
    def is_known(self) -> npt.NDArray[np.bool_]:
        return np.array([example.span.speaker != UNKNOWN_SPEAKER for example in self.data.examples])

    def with_boxes(self) -> Iterator[tuple[Example, Boxes]]:
        """Each example with its clip's face boxes. They are the same for every head, as features are not."""
        cache = self.data.cache
        for clip, examples in groupby(self.data.examples, key=lambda example: example.clip):
            boxes = read_boxes(cache.store, cache.clip(clip).annotations["faces"])
            yield from ((example, boxes) for example in examples)


def in_view(boxes: Boxes, person: str, example: Example) -> npt.NDArray[np.bool_]:
    """For each of the example's frames."""
    return ~np.isnan(boxes.at(person, np.array(example.frames))[:, 0])
