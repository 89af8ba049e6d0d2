"""All that is decided, and checked, before a head's first training step: settings, inputs, splits and folds."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Example, UtteranceDataset, select
from egocache.cache_schema.leaks import refuse_overlap, seen_in, tuning_groups
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.seen import Seen
from egocache.heads.head import HEADS, HeadSettings, dataset_for
from egocache.heads.inputs import describe_stand_ins, find_recipes, settings_for
from egocache.heads.runs.code import digest_of_head
from egocache.heads.runs.run import Config, Run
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
    fold: Collection[str]  # the groups that cross-validation leaves out

    @property
    def whole(self) -> UtteranceDataset:
        return self.training.subset([*self.training.examples, *self.tuning.examples])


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
    refuse_overlap(setup.seen, cache.catalog, (c for c in cache.catalog.clips.values() if c.split == "val"), "val")
    return setup


def set_up_folds(setup: Setup, count: int) -> list[Setup]:
    """For each fold, the same training without that fold's groups. Each has its own tuning split among the rest."""
    cache, setups = setup.training.cache, []
    examples = select(cache, "train", labelled=True, unknown_speakers=setup.settings.unknown_speakers)
    examples = [example for example in examples if example.clip not in setup.training.skipped_clips]
    for number, fold in enumerate(_deal_folds(cache, count), start=1):
        for recipe in in_order(setup.recipes.values()):
            if recipe.fitted_on and (groups := fold.intersection(recipe.fitted_on.groups)):
                raise InputError(
                    f"--folds: {recipe.name} was fitted on group {min(groups)} of the train split, so that group's "
                    "score would be too high. Cross-validate with frozen features, or with ones fitted on other data."
                )
        rest = setup.training.subset(e for e in examples if cache.clip(e.clip).group not in fold)
        setups.append(_with_data(setup.config, setup.settings, rest, fold))
        scored = (clip for clip in cache.catalog.clips.values() if clip.split == "train" and clip.group in fold)
        refuse_overlap(setups[-1].seen, cache.catalog, scored, f"train, fold {number}")
    return setups


def _deal_folds(cache: Reader, count: int) -> list[set[str]]:
    """The groups of each fold. They depend on the catalog alone, so every head and seed gets the same folds."""
    examples = select(cache, "train", labelled=True, unknown_speakers=True)
    sizes = Counter(cache.catalog.clips[example.clip].group for example in examples)
    if not 2 <= count <= len(sizes):
        raise InputError(
            f"--folds {count}: cross-validation needs at least 2 folds and a group for each, and the number of "
            f"groups in the train split is {len(sizes)}."
        )
    largest_first = sorted(sizes, key=lambda group: (-sizes[group], digest_json(group)))
    return [set(largest_first[number::count]) for number in range(count)]


def _with_data(config: Config, settings: HeadSettings, data: UtteranceDataset, fold: Collection[str] = ()) -> Setup:
    cache, recipes = data.cache, data.recipes
    seen = seen_in(cache.catalog, [cache.clip(clip) for clip in data.clips])
    for recipe in in_order(recipes.values()):
        seen |= recipe.fitted_on or seen
    parts = split_for_tuning(cache, data.examples, seen.learned_groups, fold)
    digest = digest_data(cache, parts, recipes.values(), data.turns > 0, settings.reads_word_cues())
    tuning = data.subset(parts[1]).reading(role for role in recipes if role not in config.training_only)
    config = msgspec.structs.replace(config, data=digest)
    return Setup(config, settings, recipes, seen, data.subset(parts[0]), tuning, fold)


def split_for_tuning(
    cache: Reader, examples: Sequence[Example], learned_groups: Collection[str] = (), fold: Collection[str] = ()
) -> tuple[list[Example], list[Example]]:
    """The examples to learn from, and those to choose the best weights on.

    Args:
        learned_groups: groups whose labels a fine-tuned input has learned, which makes them useless for tuning.
        fold: groups that cross-validation has taken out of the training split.
    """
    clips = {name: clip for name, clip in cache.catalog.clips.items() if clip.group not in fold}
    held_out = tuning_groups(replace(cache.catalog, clips=clips)) - set(learned_groups)
    training = [example for example in examples if clips[example.clip].group not in held_out]
    if len({example.label for example in training}) < 2:
        raise InputError(
            "Training needs both labels, 1 and 0, outside the groups that are held out. Label more utterances in the "
            "train split, and ingest again."
        )
    return training, [example for example in examples if clips[example.clip].group in held_out]


def digest_data(
    cache: Reader, parts: Sequence[list[Example]], recipes: Iterable[Recipe], has_turns: bool, has_words: bool
) -> str:
    """Identifies all that a run learns from. `parts` are its training and its tuning utterances."""
    names = {example.clip for part in parts for example in part}
    clips = [cache.clip(name) for name in cache.catalog.clips if name in names]
    entries = [recipe.entry_key(clip.facets) for recipe in recipes for clip in clips]
    turns = [(clip.annotations["spans"], clip.wearer) for clip in clips if has_turns]
    words = [(clip.annotations["text"], "") for clip in clips if has_words]
    return digest_json([*parts, entries, turns + words])


def labels_of(examples: Iterable[Example]) -> torch.Tensor:
    return torch.tensor([example.label for example in examples], dtype=torch.float32)


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed}: give a whole number from 0 up to 2^63.")
