"""Applying a run's head to the cached features of one split."""

from collections.abc import Sequence
from dataclasses import dataclass

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import UtteranceDataset, select
from egocache.cache_schema.leaks import refuse_overlap
from egocache.heads.head import dataset_for
from egocache.heads.inputs import silent_wearer_warning
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import Scorer
from egocache.heads.scoring.scored_split import ScoredSplit
from egocache.support.errors import InputError
from egocache.support.hardware import choose_device
from egocache.support.settings import command
from egocache.support.terminal import some


@dataclass(frozen=True, kw_only=True)
class AppliedRun(ScoredSplit):
    """A run's scores, with the head and the data that gave them, which can be scored again under other conditions."""

    scorer: Scorer
    data: UtteranceDataset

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
    ) -> "AppliedRun":
        """Refuses clips that the run was fitted on, unless the training split is what was asked for.

        `without` names optional inputs to withhold.
        """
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
        remarks = [*run.seen.notices, *run.stand_ins.values()]
        if split == "train":
            remarks.append("A run is fitted on train, so its scores there are too high.")
        else:
            refuse_overlap(run.seen, cache.catalog, clips, split)
        if warning := silent_wearer_warning(settings, data):
            remarks.append(warning)
        sees_faces = any("faces" in recipe.inputs(clips[0].facets) for recipe in data.recipes.values())
        if sees_faces and {clip.media.box_only for clip in clips if clip.media} - set(run.seen.box_only):
            remarks.append(
                "Faces are cropped differently in Ego4D and in tables, and the run was trained on the other."
            )
        logits = scorer.logits(data)
        return cls(
            cache=cache,
            examples=data.examples,
            utterance_scores=scorer.probabilities(logits.utterances),
            frame_scores=list(map(scorer.probabilities, logits.frames)),
            inputs={role: recipe.name for role, recipe in recipes.items()},
            remarks=remarks,
            scorer=scorer,
            data=data,
        )
