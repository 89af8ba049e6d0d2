"""Several models on the same rows: each one's score, and its paired gain over the first."""

import os
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.heads.runs.run import Run
from egocache.heads.scoring.intervals import Estimate, Jackknife
from egocache.heads.scoring.metrics import accuracy
from egocache.heads.scoring.models import OUT_OF_FOLD, Model, cache_split, score_split
from egocache.heads.scoring.results_table import ComparedModel, Comparison
from egocache.heads.scoring.scored_split import Rows, ScoredSplit, on_shared_examples
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.registry import name_of
from egocache.support.terminal import some


def with_scores(models: Sequence[ComparedModel], scores: Sequence[Sequence[Rows]]) -> list[ComparedModel]:
    """The models with their figures filled in. `scores` has each model's seeds, all on the same rows."""
    compared, baseline = list(models), None
    for position, seeds in enumerate(scores):
        if not seeds:  # all its runs failed
            continue
        labels, _, groups = seeds[0]
        jackknife = Jackknife.of(labels, [rows.scores for rows in seeds], groups)
        score, gain = jackknife.score(), jackknife.gain_over(baseline) if baseline else Estimate(None)
        if position == 0:
            baseline, gain = jackknife, Estimate(0.0)
        accuracies = [accuracy(labels, rows.scores) for rows in seeds]
        has_spread = len(seeds) > 1 and score.value is not None
        compared[position] = replace(
            models[position],
            seeds=len(seeds),
            map=score.value,
            map_sd=stdev(jackknife.by_seed.tolist()) if has_spread else None,
            map_interval=score.interval,
            gain=gain.value,
            interval=gain.interval,
            accuracy=fmean(accuracies),
            accuracy_sd=stdev(accuracies) if has_spread else None,
            why_no_interval=score.why_no_interval,
        )
    return compared


def compare(
    models: Sequence[Model], cache: Cache, split: str, device: str, skip_incomplete: bool, names: Sequence[str] = ()
) -> Comparison:
    """Runs that differ only in their seeds are one model."""
    families = by_seed(models)
    if names and len(names) != len(families):
        raise InputError(f"Give one --name for each of the {len(families)} rows: {some(names_of(models, families))}.")
    scored = [
        # A file is compared on whatever it covers. A run with incomplete features needs the user's word.
        score_split([model], cache, split, device, skip_incomplete=skip_incomplete or not isinstance(model, Run))
        for model in models
    ]
    return compare_scored(models, on_shared_examples(scored), split, names)


def compare_scored(
    models: Sequence[Model], scored: Sequence[ScoredSplit], split: str, names: Sequence[str] = ()
) -> Comparison:
    """`scored` has each model's scores, all for the same examples."""
    cache, shared, families = scored[0].cache, set(scored[0].examples), by_seed(models)
    rows = [each.rows() for each in scored]
    remarks = list(dict.fromkeys(remark for each in scored for remark in each.remarks))
    wanted = select(cache, cache_split(split), labelled=True, unknown_speakers=False)
    if left_out := [example for example in wanted if example not in shared]:
        clips = some(sorted({example.clip for example in left_out}))
        remarks.append(f"{len(left_out):,} utterances lack a score from some model, and are left out for all: {clips}.")
    listed = [
        ComparedModel(name=name, inputs=scored[members[0]].inputs, runs=[str(models[m].path) for m in members])
        for name, members in zip(names or names_of(models, families), families, strict=True)
    ]
    return Comparison(
        cache=str(cache.store.root),
        split=split,
        shared_rows=len(rows[0].labels),
        groups=len(set(rows[0].groups.tolist())),
        rows=with_scores(listed, [[rows[member] for member in members] for members in families]),
        remarks=remarks,
    )


def default_split(models: Sequence[Model]) -> str:
    return OUT_OF_FOLD if all(isinstance(model, Run) and model.fold_count for model in models) else "val"


def by_seed(models: Sequence[Model]) -> list[list[int]]:
    """The models' positions, with runs that differ only in their seeds together, unless that leaves one row."""
    families: dict[object, dict[int, int]] = {}  # what they share -> seed -> position
    for position, model in enumerate(models):
        key, seed = str(position), 0
        if isinstance(model, Run):
            config, roles = model.config, model.recipes
            # Their data includes their inputs, however those were named.
            settings = {name: value for name, value in config.settings.items() if name not in roles}
            head = name_of(config.head), config.code, config.version
            key, seed = digest_json([head, settings, config.data, model.fold_count]), config.seed
        is_repeat = seed in families.get(key, ())  # a copy of a run is no further seed
        families.setdefault(position if is_repeat else key, {})[seed] = position
    if len(families) == 1:
        return [[position] for position in range(len(models))]
    return [list(members.values()) for members in families.values()]


def names_of(models: Sequence[Model], families: Sequence[Sequence[int]]) -> list[str]:
    """As much of each path as tells the models apart. Seeds are named by how their paths begin, as in `social-*`."""
    paths = [model.path.resolve() for model in models]
    folder = os.path.commonpath([path.parent for path in paths])
    short = [[str(paths[member].relative_to(folder)) for member in members] for members in families]
    stems = [os.path.commonprefix(each) for each in short]  # noqa: RUF071
    is_distinct = [stem and stems.count(stem) == 1 for stem in stems]
    return [
        f"{stem}*" if len(each) > 1 and distinct else ", ".join(each)
        for each, stem, distinct in zip(short, stems, is_distinct, strict=True)
    ]
