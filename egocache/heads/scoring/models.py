"""Getting scores from what can be evaluated, compared and submitted: runs, and anyone's scores by utterance id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from egocache.cache_schema.annotations import UNKNOWN_SPEAKER, utterance_id
from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import UtteranceDataset, select
from egocache.cache_schema.leaks import refuse_overlap
from egocache.heads.head import dataset_for
from egocache.heads.inputs import silent_wearer_warning
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import Scorer
from egocache.heads.scoring.scored_split import ScoredSplit, ensemble
from egocache.support.errors import InputError
from egocache.support.hardware import choose_device
from egocache.support.settings import command
from egocache.support.terminal import some

OUT_OF_FOLD = "folds"  # in place of a split's name: train, each group scored by the fold that did not see it


@dataclass(frozen=True)
class StoredScores:
    path: Path
    by_id: Mapping[str, float]  # probabilities
    inputs: dict[str, str]  # the recipe of each role, where that is known


Model = Run | StoredScores


@dataclass(frozen=True, kw_only=True)
class AppliedRun(ScoredSplit):
    """A run's scores, with the head and the data that gave them, which can be scored again under other conditions."""

    scorer: Scorer
    data: UtteranceDataset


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
    """One model's scores, or those of an ensemble of several. `without` names optional inputs to withhold."""
    members: list[ScoredSplit] = []
    remarks = list(cache.catalog.notices)
    for model in models:
        if isinstance(model, Run):
            remarks += [*model.seen.notices, *model.config.stand_ins.values()]
        if isinstance(model, Run) and split != OUT_OF_FOLD:
            members.append(_apply(model, cache, split, device, labelled, skip_incomplete, without))
        elif without:
            raise InputError(f"--without cannot change the scores that are stored in {model.path}. Leave it out.")
        else:
            stored = _out_of_fold(model) if isinstance(model, Run) else model
            members.append(_look_up(stored, cache, cache_split(split), labelled, skip_incomplete))
    scored = members[0] if len(members) == 1 else ensemble(members)
    return replace(scored, remarks=list(dict.fromkeys([*remarks, *scored.remarks])))


def _apply(
    run: Run, cache: Cache, split: str, device: str, labelled: bool, skip_incomplete: bool, without: Sequence[str]
) -> AppliedRun:
    """Refuses clips that the run was fitted on, unless the training split is what was asked for."""
    scorer = run.load().to(choose_device(device))
    settings = scorer.head.settings
    optional = [role for role in run.scoring_recipes if settings.roles()[role].optional]
    if required := [role for role in without if role not in optional]:
        raise InputError(
            f"--without {required[0]}: the inputs that this run can do without are: {some(optional) or 'none'}."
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
    extract = command("extract", "--for", run.path, "--split", split, "--cache", cache.store.root)
    data = dataset_for(settings, cache, recipes, examples, skip_incomplete, extract)
    clips = [cache.clip(clip) for clip in data.clips]
    remarks = []
    if split == "train":
        remarks.append("A run is fitted on train, so its scores there are too high.")
    else:
        refuse_overlap(run.seen, cache.catalog, clips, split)
    if warning := silent_wearer_warning(settings, data):
        remarks.append(warning)
    sees_faces = any("faces" in recipe.inputs(clips[0].facets) for recipe in data.recipes.values())
    if sees_faces and {clip.media.box_only for clip in clips if clip.media} - set(run.seen.box_only):
        remarks.append("Faces are cropped differently in Ego4D and in tables, and the run was trained on the other.")
    logits = scorer.logits(data)
    return AppliedRun(
        cache=cache,
        examples=data.examples,
        utterance_scores=scorer.probabilities(logits.utterances),
        frame_scores=list(map(scorer.probabilities, logits.frames)),
        inputs={role: recipe.name for role, recipe in recipes.items()},
        remarks=remarks,
        scorer=scorer,
        data=data,
    )


def _out_of_fold(run: Run) -> StoredScores:
    if not run.fold_count:
        raise InputError(f"{run.path} was not cross-validated. Train a run with --folds, or choose another --split.")
    return StoredScores(run.path, run.fold_scores, {role: recipe.name for role, recipe in run.scoring_recipes.items()})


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
    values = np.array([scores[example.id] for example in examples])
    frames = [np.full(len(example.frames), value) for example, value in zip(examples, values, strict=True)]
    return ScoredSplit(
        cache=cache, examples=examples, utterance_scores=values, frame_scores=frames, inputs=stored.inputs
    )
