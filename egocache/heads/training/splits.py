"""Dividing the training split by group: into training and tuning utterances, and into folds."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from egocache.cache_schema.dataset import Example, select
from egocache.cache_schema.leaks import tuning_groups
from egocache.cache_schema.reader import Reader
from egocache.support.digests import digest_json
from egocache.support.errors import InputError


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


def deal_folds(cache: Reader, count: int) -> list[set[str]]:
    """The groups of each fold. They depend on the catalog alone, so every head and seed gets the same folds.

    Each group, from the largest down, joins the fold that has the fewest labelled utterances so far.
    """
    examples = select(cache, "train", labelled=True, unknown_speakers=True)
    sizes = Counter(cache.catalog.clips[example.clip].group for example in examples)
    if not 2 <= count <= len(sizes):
        raise InputError(
            f"--folds {count}: cross-validation needs at least 2 folds and a group for each, and the number of "
            f"groups in the train split is {len(sizes)}."
        )
    folds: list[set[str]] = [set() for _ in range(count)]
    loads = [0] * count
    for group in sorted(sizes, key=lambda group: (-sizes[group], digest_json(group))):
        lightest = loads.index(min(loads))
        folds[lightest].add(group)
        loads[lightest] += sizes[group]
    return folds


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed}: give a whole number from 0 up to 2^63.")
