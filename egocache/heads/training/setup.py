"""All that is decided, and checked, before a head's first training step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import UtteranceDataset, select
from egocache.cache_schema.leaks import refuse_overlap, seen_in
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.seen import Seen
from egocache.heads.head import HEADS, HeadSettings, dataset_for
from egocache.heads.inputs import describe_stand_ins, find_recipes, settings_for
from egocache.heads.runs.code import digest_of_head
from egocache.heads.runs.own_data import digest_labels
from egocache.heads.runs.run import Config, Run
from egocache.heads.training.splits import check_seed, deal_folds, split_for_tuning
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.markers import Earlier
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import as_text


@dataclass(frozen=True)
class Setup:
    config: Config
    settings: HeadSettings
    recipes: dict[str, Recipe]
    seen: Seen
    training: UtteranceDataset
    tuning: UtteranceDataset
    fold: Collection[str] = ()  # the groups that cross-validation leaves out


def set_up(
    head: str, cache: Cache, given: Mapping[str, object], seed: int, skip_incomplete: bool, run: Run | None = None
) -> Setup:
    """If `run` is this same one, unfinished, it keeps its settings and inputs, whatever the defaults are by now."""
    check_seed(seed)
    kind, texts, code = HEADS.find(head), {key: as_text(value) for key, value in given.items()}, digest_of_head(head)
    stored = run.config if run and run.exists else None
    is_repeat = stored and (name_of(stored.head), stored.code, stored.given) == (name_of(head), code, texts)
    if run and stored and is_repeat and run.checkpoint.exists():
        settings, recipes, stand_ins = kind.Settings.from_stored(stored.settings), run.recipes, stored.stand_ins
    else:
        # A setting that is newer than the run keeps the value that the run was trained with.
        earlier = {k: v for k, v in Earlier.values_in(kind.Settings).items() if stored and k not in stored.settings}
        settings = settings_for(cache, head, {**earlier, **given})
        options = [*(("--out", run.path) if run else ()), *(("--seed", seed) if seed else ())]
        recipes = find_recipes(cache, head, settings, given, options)
        stand_ins = describe_stand_ins(settings, given)

    config = Config(
        head=str(Path(head).absolute()) if is_file_reference(head) else head,
        code=code,
        version=kind.built_in_version(),
        settings=settings.model_dump(mode="json"),
        given=texts,
        stand_ins=stand_ins,
        training_only=[role for role in recipes if settings.roles()[role].training_only],
        seed=seed,
        cache=str(cache.store.root),
        skip_incomplete=skip_incomplete,
    )
    examples = select(cache, "train", labelled=True, unknown_speakers=settings.unknown_speakers)
    setup = _with_data(config, settings, dataset_for(settings, cache, recipes, examples, skip_incomplete))
    val = [clip for clip in cache.catalog.clips.values() if clip.split == "val"]
    refuse_overlap(setup.seen, cache.catalog, val, "val")
    return setup


def set_up_folds(whole: Setup, count: int) -> list[Setup]:
    """For each fold, the same training without that fold's groups. Each has its own tuning split among the rest."""
    cache, setups = whole.training.cache, []
    examples = sorted([*whole.training.examples, *whole.tuning.examples], key=lambda example: example.clip)
    for number, fold in enumerate(deal_folds(cache, count), start=1):
        for recipe in in_order(whole.recipes.values()):
            if recipe.fitted_on and (groups := fold.intersection(recipe.fitted_on.groups)):
                raise InputError(
                    f"--folds: {recipe.name} was fitted on group {min(groups)} of the train split, so that group's "
                    "score would be too high. Cross-validate with frozen features, or with ones fitted on other data."
                )
        rest = whole.training.subset(e for e in examples if cache.clip(e.clip).group not in fold)
        setups.append(_with_data(whole.config, whole.settings, rest, fold))
        scored = (clip for clip in cache.catalog.clips.values() if clip.split == "train" and clip.group in fold)
        refuse_overlap(setups[-1].seen, cache.catalog, scored, f"train, fold {number}")
    return setups


def _with_data(config: Config, settings: HeadSettings, data: UtteranceDataset, fold: Collection[str] = ()) -> Setup:
    cache, recipes = data.cache, data.recipes
    clips = [cache.clip(clip) for clip in data.clips]
    seen = reduce(or_, (r.fitted_on for r in in_order(recipes.values()) if r.fitted_on), seen_in(cache.catalog, clips))
    training, tuning = map(data.subset, split_for_tuning(cache, data.examples, seen.learned_groups, fold))
    tuning = tuning.reading(role for role in recipes if role not in config.training_only)

    entries = [recipe.entry_key(clip.facets) for recipe in recipes.values() for clip in clips]
    context = [(clip.annotations["spans"], clip.wearer) for clip in clips] if data.turns else []
    context += [(clip.annotations["text"], "") for clip in clips] if settings.reads_word_cues() else []
    config = msgspec.structs.replace(
        config,
        data=digest_json([training.examples, tuning.examples, entries, context]),
        clips=data.clips,
        labels=digest_labels(cache.catalog, data.clips),
    )
    return Setup(config, settings, recipes, seen, training, tuning, fold)
