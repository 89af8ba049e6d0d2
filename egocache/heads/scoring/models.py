"""What can be evaluated, compared and submitted: runs, and anyone's scores by utterance id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, utterance_id
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.heads.runs.run import Run
from egocache.heads.scoring.applied_run import AppliedRun
from egocache.heads.scoring.scored_split import ScoredSplit, ensemble
from egocache.support.errors import InputError
from egocache.support.terminal import some

OUT_OF_FOLD = "folds"  # in place of a split's name: train, each group scored by the fold that did not see it


@dataclass(frozen=True)
class StoredScores:
    path: Path
    by_id: Mapping[str, float]  # probabilities


Model = Run | StoredScores


def cache_split(split: str) -> str:
    """The split of the cache whose utterances are scored."""
    return "train" if split == OUT_OF_FOLD else split


def score_split(
    models: Sequence[Model],
    cache: Cache,
    split: str,
    device: str,
    *,
    labelled: bool = True,
    skip_incomplete: bool = False,
    without: Sequence[str] = (),
) -> ScoredSplit:
    """One model's scores, or those of an ensemble of several."""

    def score(model: Model) -> ScoredSplit:
        if isinstance(model, Run) and split != OUT_OF_FOLD:
            return AppliedRun.of(
                model, cache, split, device, labelled=labelled, skip_incomplete=skip_incomplete, without=without
            )
        if without:
            raise InputError(f"--without cannot change the scores that are stored in {model.path}. Leave it out.")
        if isinstance(model, Run):
            return _out_of_fold(model, cache, skip_incomplete)
        return _look_up(model, cache, cache_split(split), labelled, skip_incomplete)

    members = [score(model) for model in models]
    scored = members[0] if len(members) == 1 else ensemble(members)
    return replace(scored, remarks=list(dict.fromkeys([*cache.catalog.notices, *scored.remarks])))


def _out_of_fold(run: Run, cache: Cache, skip_incomplete: bool) -> ScoredSplit:
    if not run.fold_count:
        raise InputError(f"{run.path} was not cross-validated. Train a run with --folds, or choose another --split.")
    stored = StoredScores(run.path, run.fold_scores)
    inputs = {role: recipe.name for role, recipe in run.scoring_recipes.items()}
    return replace(
        _look_up(stored, cache, "train", True, skip_incomplete),
        inputs=inputs,
        remarks=[*run.seen.notices, *run.stand_ins.values()],
    )


def _look_up(stored: StoredScores, cache: Cache, split: str, labelled: bool, skip_incomplete: bool) -> ScoredSplit:
    """Scores of other splits are passed over. Unknown speakers may be left out, provided that all of them are."""
    examples = select(cache, split, labelled=labelled, unknown_speakers=True)
    catalog = cache.catalog
    splits = {utterance_id(c.id, u.span): c.split for c in catalog.clips.values() for u in catalog.utterances[c.id]}
    # A segment of Ego4D's test set is one utterance, which other tools know by the segment's id.
    segments = {e.clip: e.id for e in examples if (media := catalog.clips[e.clip].media) and media.is_segment}
    scores = {segments.get(name, name): score for name, score in stored.by_id.items()}
    if unknown := [name for name in scores if name not in splits]:
        raise InputError(
            f"{stored.path} has ids that {cache.store.root} lacks: {some(unknown)}. Its ids look like "
            f"{examples[0].id} (clip:speaker:start-end, in milliseconds). Correct them, or name another --cache."
        )
    if not any(example.id in scores for example in examples if example.span.speaker == UNKNOWN_SPEAKER):
        examples = [example for example in examples if example.span.speaker != UNKNOWN_SPEAKER]
    missing = [example.id for example in examples if example.id not in scores]
    if len(missing) == len(examples):
        raise InputError(
            f"{stored.path} has no score for split '{split}', which has {some(missing, 3)}. Its scores are for: "
            f"{', '.join(sorted({repr(splits[name]) for name in scores})) or 'nothing'}. Choose another --split."
        )
    if missing and not skip_incomplete:
        otherwise = ", or leave them out with --skip-incomplete" if labelled else ""
        raise InputError(f"{stored.path} has no score for {some(missing)}, of split '{split}'. Add them{otherwise}.")
    examples = [example for example in examples if example.id in scores]
    return ScoredSplit(cache=cache, examples=examples, utterance_scores=np.array([scores[e.id] for e in examples]))
