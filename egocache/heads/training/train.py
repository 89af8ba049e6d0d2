"""Trains a head from a cache into a run folder."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec
import torch
from filelock import FileLock, Timeout

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import UtteranceDataset, select
from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.seen import Seen, tuning_groups
from egocache.cache_schema.upkeep.garbage import protect
from egocache.heads.head import HEADS, dataset_for
from egocache.heads.inputs import find_recipes, settings_for
from egocache.heads.runs.run import Config, Run, code_of
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.loop import fit
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.hardware import choose_device
from egocache.support.registry import is_file_reference, name_of
from egocache.support.settings import as_text
from egocache.support.terminal import log

_LOCK = ".lock"


@dataclass(frozen=True)
class Setup:
    """All that is decided before the first step."""

    config: Config
    recipes: dict[str, Recipe]
    seen: Seen
    training: UtteranceDataset
    tuning: UtteranceDataset


def set_up(
    head: str, cache: Cache, given: Mapping[str, object], seed: int, skip_incomplete: bool, run: Run | None = None
) -> Setup:
    """If `run` is this same one, unfinished, it keeps its inputs, whichever recipes are current by now."""
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed}: give a whole number from 0 up to 2^63.")
    reference = str(Path(head).absolute()) if is_file_reference(head) else head
    texts = {key: as_text(value) for key, value in given.items()}
    if run and run.checkpoint.exists() and (run.config.head, run.config.given) == (reference, texts):
        settings, recipes = HEADS.find(head).Settings.parse(run.config.settings, f"head '{head}'"), run.recipes
    else:
        settings = settings_for(cache, head, given)
        options = [*(("--out", run.path) if run else ()), *(("--seed", seed) if seed else ())]
        recipes = find_recipes(cache, head, settings, given, options)
    examples = select(cache, "train", labelled=True, unknown_speakers=settings.unknown_speakers)
    data = dataset_for(settings, cache, recipes, examples, skip_incomplete)
    clips = [cache.clip(clip) for clip in data.clips]
    seen = reduce(or_, (r.fitted_on for r in in_order(recipes.values()) if r.fitted_on), Seen.of(clips))
    seen.refuse_overlap((clip for clip in cache.catalog.clips.values() if clip.split == "val"), "val")

    held_out = tuning_groups(cache.catalog) - set(seen.learned_groups)  # they differ if train has grown since
    training = data.subset(e for e in data.examples if cache.clip(e.clip).group not in held_out)
    tuning = data.subset(e for e in data.examples if cache.clip(e.clip).group in held_out)
    training_only = [role for role in recipes if settings.roles()[role].training_only]
    tuning = tuning.reading(role for role in recipes if role not in training_only)
    if len({example.label for example in training.examples}) < 2:
        raise InputError(
            "Training needs both labels, 1 and 0, outside the groups held out for tuning. Label more "
            "utterances in the train split, and ingest again."
        )

    entries = [recipe.entry_key(clip.facets) for recipe in recipes.values() for clip in clips]
    context = [(clip.annotations["spans"], clip.wearer) for clip in clips] if data.turns else []
    config = Config(
        head=reference,
        code=code_of(head),
        settings=settings.model_dump(mode="json"),
        given=texts,
        training_only=training_only,
        seed=seed,
        cache=str(cache.store.root),
        data=digest_json([training.examples, tuning.examples, entries, context]),
        skip_incomplete=skip_incomplete,
    )
    return Setup(config, recipes, seen, training, tuning)


def train(
    head: str,
    cache: Cache,
    out: str | os.PathLike[str] | None,
    given: Mapping[str, object],
    seed: int,
    device: str,
    skip_incomplete: bool,
) -> Run:
    """Val is never read. If `out` holds this same run, it is resumed, or left alone if it has finished."""
    torch_device = choose_device(device)
    setup = set_up(head, cache, given, seed, skip_incomplete, None if out is None else Run(out))
    config, recipes, training, tuning = setup.config, setup.recipes, setup.training, setup.tuning
    run = Run(_new_folder(name_of(head)) if out is None else out)
    _check_folder(run, config)
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(run.path / _LOCK, blocking=False):
            if run.weights.exists():
                log.info("%s has already finished training", run.path)
                return run
            run.start(config, recipes, setup.seen)
            protect(cache, run.path, list(recipes.values()))
            _describe_data(training, tuning)
            log.info("Training %s on %d utterances, tuning on %d, into %s", head, len(training), len(tuning), run.path)
            torch.manual_seed(seed)
            fit(Scorer(config.head, config.settings, recipes).to(torch_device), training, tuning, run, seed)
    except Timeout:
        raise InputError(f"Another process is training into {run.path}. Choose another --out.") from None
    except KeyboardInterrupt:
        log.warning("Resume with: %s", run.resume_command())
        raise
    return run


def _describe_data(training: UtteranceDataset, tuning: UtteranceDataset) -> None:
    if not len(tuning):
        log.warning("No group can be held out for tuning: the last epoch is kept, and calibrated on train.")
    elif len({example.label for example in tuning.examples}) < 2:
        log.warning("The groups held out for tuning have one label only, so the scores will be poorly calibrated.")
    if training.turns:
        log.info("Input turns is who spoke when, from the catalog")
    for role, recipe in training.recipes.items():
        missing = training.missing_shares(role).mean()
        say = log.warning if missing > 0.9 else log.info
        say("Input %s is %s; %.0f%% of it is masked", role, recipe.name, 100 * missing)


def _new_folder(head: str) -> Path:
    for number in itertools.count(1):
        try:
            (path := Path("runs", f"{head}-{number:03d}")).mkdir(parents=True)
        except FileExistsError:
            continue
        return path
    raise AssertionError


def _check_folder(run: Run, config: Config) -> None:
    if run.exists:
        stored, wanted = (msgspec.structs.asdict(each) | each.settings for each in (run.config, config))
        names = [name for name in wanted if name not in ("cache", "settings", "given", "skip_incomplete")]
        if differing := [name for name in names if stored.get(name) != wanted[name]]:
            raise InputError(f"{run.path} holds a run with other {', '.join(differing)}. Choose another --out.")
    elif run.path.exists() and (run.path.is_file() or any(not p.name.startswith(".") for p in run.path.iterdir())):
        raise InputError(f"{run.path} exists and is not a run. Choose a new or empty folder for --out.")
