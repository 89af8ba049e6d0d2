"""A run applied to one split: the starting point of every kind of evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import numpy.typing as npt

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, Boxes
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.dataset import Example, UtteranceDataset, select
from egocache.heads.head import dataset_for
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import Scorer
from egocache.support.errors import InputError
from egocache.support.hardware import choose_device
from egocache.support.settings import command
from egocache.support.terminal import log, some


@dataclass(frozen=True)
class Scored:
    scorer: Scorer
    data: UtteranceDataset  # with unknown speakers
    utterance_scores: npt.NDArray[np.float64]  # probabilities
    frame_scores: list[npt.NDArray[np.float64]]

    @classmethod
    def of(
        cls,
        run: Run,
        cache: Cache,
        split: str,
        device: str,
        *,
        labelled: bool,
        skip_incomplete: bool,
        without: Sequence[str] = (),
    ) -> "Scored":
        """Refuses clips that the run was fitted on, unless the training split is what was asked for.

        `without` names optional inputs to withhold.
        """
        scorer = run.load().to(choose_device(device))
        settings = scorer.head.settings
        optional = [role for role in run.scoring_recipes if settings.roles()[role].optional]
        for role in set(without) - set(optional):
            raise InputError(
                f"--without {role}: the inputs that this run can do without are: {some(optional) or 'none'}."
            )
        recipes = {role: recipe for role, recipe in run.scoring_recipes.items() if role not in without}
        segments = [c for c in cache.catalog.clips.values() if c.split == split and c.media and c.media.is_segment]
        if segments and scorer.head.needs_context:
            raise InputError(
                f"{run.config.head} needs the conversation around each utterance, and Ego4D's test set has only "
                "isolated segments. Score it on val, or submit a head that needs no context, such as egoadapt."
            )
        if segments and labelled:
            raise InputError("Ego4D's test set has no labels. Write its scores with --submission FILE.")
        examples = select(cache, split, labelled=labelled, unknown_speakers=True)
        mend = command("extract", "--for", run.path, "--split", split, "--cache", cache.store.root)
        data = dataset_for(settings, cache, recipes, examples, skip_incomplete, mend)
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
    def headline(self) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float64]]:
        """The labels and scores of known speakers' utterances."""
        return self.labels[self.is_known], self.utterance_scores[self.is_known]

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
