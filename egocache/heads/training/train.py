"""Trains a head from a cache into a run folder, and cross-validates it if asked."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.optim import AdamW

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.cache_schema.upkeep.garbage import protect
from egocache.heads.batching import batches, in_memory_if_small
from egocache.heads.head import HEADS
from egocache.heads.inputs import silent_wearer_warning
from egocache.heads.runs.run import Config, Folds, Run, write_tensors
from egocache.heads.runs.scorer import Scorer, fit_platt
from egocache.heads.scoring.models import score_split
from egocache.heads.training.loop import Learner, Record, checked_folder, train_round, train_to_best, writing_to
from egocache.heads.training.overconfidence import swap_shares, swapped
from egocache.heads.training.setup import Setup, labels_of, set_up, set_up_folds
from egocache.support.errors import InputError
from egocache.support.hardware import choose_device, training_dtype
from egocache.support.registry import name_of
from egocache.support.terminal import log, progress


def train(
    head: str,
    cache: Cache,
    out: str | os.PathLike[str] | None,
    given: Mapping[str, object],
    seed: int,
    device: str,
    skip_incomplete: bool,
    folds: int = 0,
    tensorboard: bool = False,
) -> Run:
    """Val is never read. If `out` holds this same run, it is resumed, or left alone if it has finished.

    With `folds`, a further run is trained without each fold of the train split, and scores that fold.
    """
    torch_device = choose_device(device)
    run = None if out is None else Run(checked_folder(out, "config.json", "a run"))
    setup = set_up(head, cache, given, seed, skip_incomplete, run)
    fold_setups = set_up_folds(setup, folds) if folds else []
    run = run or Run(_new_folder(name_of(head)))
    if folds and run.fold_count not in (0, folds):
        raise InputError(f"{run.path} holds a run with {run.fold_count} folds. Choose another --out.")
    _describe_data(setup)
    try:
        _train_into(run, cache, setup, torch_device, tensorboard)
        if folds and not run.fold_count:
            scores: dict[str, float] = {}
            for number, fold in enumerate(fold_setups, start=1):
                fold_run = Run(checked_folder(run.path / f"folds/{number}-of-{folds}", "config.json", "a run"))
                _train_into(fold_run, cache, fold, torch_device, tensorboard)
                scored = score_split([fold_run], cache, "train", device, skip_incomplete=skip_incomplete)
                rows = zip(scored.examples, scored.utterance_scores.tolist(), strict=True)
                scores |= {e.id: score for e, score in rows if cache.clip(e.clip).group in fold.fold}
            run.write_missing("folds", Folds(folds, scores))
    except KeyboardInterrupt:
        if run.exists:
            log.warning("Resume with: %s", run.resume_command(*(["--folds", folds] if folds else [])))
        raise
    return run


def _train_into(run: Run, cache: Cache, setup: Setup, device: torch.device, tensorboard: bool) -> None:
    config = setup.config
    with writing_to(run.path, tensorboard) as draw:

        def on_epoch(history: list[Record]) -> None:
            run.append_epochs(history)
            draw(history)

        if run.exists:
            _refuse_another_run(run, config)
        if run.weights.exists():
            log.info("%s has already finished training", run.path)
            draw(run.epochs)
            return
        run.start(config, setup.recipes, setup.seen)
        protect(cache, run.path, list(setup.recipes.values()))
        counts = len(setup.training), len(setup.tuning)
        log.info("Training %s on %d utterances, tuning on %d, into %s", name_of(config.head), *counts, run.path)
        torch.manual_seed(config.seed)
        scorer = Scorer(config.head, config.settings, setup.recipes).to(device)
        fit(scorer, setup, run.checkpoint, on_epoch)
        write_tensors(run.weights, scorer.state_dict())
        run.checkpoint.unlink(missing_ok=True)


def fit(scorer: Scorer, setup: Setup, checkpoint: Path, on_epoch: Callable[[list[Record]], None]) -> None:
    """Takes statistics, trains to the end from the checkpoint if there is one, and calibrates."""
    settings, training, tuning, seed = setup.settings, setup.training, setup.tuning, setup.config.seed
    swaps = swap_shares(training, tuning) if settings.swap_overconfident else {}
    if not checkpoint.exists():
        with scorer.blamed():
            scorer.head.fit(training)

    if any(parameter.requires_grad for parameter in scorer.parameters()):
        train_to_best(_learner(scorer, training, tuning, swaps, seed), checkpoint, on_epoch)
        if settings.final_epochs and len(tuning):
            # These store no checkpoint: after an interruption they start again from the best weights.
            log.info("Finishing with %d epochs on all of train, the tuning split included", settings.final_epochs)
            learner = _learner(scorer, setup.whole, tuning.subset([]), swaps, seed)
            for index in range(settings.final_epochs):
                learner.optimiser.param_groups[0]["lr"] /= 2  # no selection follows, so the weights must settle
                train_round(learner, settings.epochs + index)

    if settings.calibrate:
        torch.manual_seed(seed)
        is_unseen = len(tuning) > 0 and not settings.final_epochs
        data = tuning if is_unseen else setup.whole
        logits = scorer.logits(data, partial(swapped, shares={} if is_unseen else swaps))
        slope, offset = fit_platt(logits.utterances, labels_of(data.examples), may_sharpen=is_unseen)
        scorer.slope.fill_(slope)
        scorer.offset.fill_(offset)


def _learner(
    scorer: Scorer, training: UtteranceDataset, tuning: UtteranceDataset, swaps: Mapping[str, float], seed: int
) -> Learner:
    """Each round is an epoch."""
    settings, device = scorer.head.settings, scorer.slope.device
    training_rows, tuning_rows = in_memory_if_small(training, device), in_memory_if_small(tuning, device)

    def epoch(index: int) -> Iterator[tuple[Batch, int]]:
        rng, previous = np.random.default_rng([seed, index + 1]), None
        torch.manual_seed(int(rng.integers(2**63)))
        with progress(f"Epoch {index + 1}", len(training), "utterances") as advance:
            for batch in batches(training_rows, settings.batch_size, device, rng, settings.pool_batches):
                yield swapped(batch, swaps, previous), len(batch.ids)
                previous = batch
                advance(len(batch.ids))

    return Learner(
        model=scorer,
        optimiser=AdamW(scorer.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True),
        dtype=training_dtype(device, settings.mixed_precision),
        round_ends=list(range(1, settings.epochs + 1)),
        batches=epoch,
        loss=scorer.head.loss,
        tuning_logits=lambda: scorer.logits(tuning_rows).utterances,
        tuning_labels=labels_of(tuning.examples),
        patience=settings.patience,
        max_gradient_norm=settings.max_gradient_norm,
        explaining_errors=scorer.blamed,
    )


def _describe_data(setup: Setup) -> None:
    training, tuning = setup.training, setup.tuning
    for warning in filter(None, [*setup.config.stand_ins.values(), silent_wearer_warning(setup.settings, setup.whole)]):
        log.warning("%s", warning)
    if not len(tuning):
        log.warning("No group can be held out for tuning: the last epoch is kept, and calibrated on train.")
    elif len({example.label for example in tuning.examples}) < 2:
        log.warning("The groups held out for tuning have one label only, so the scores will be poorly calibrated.")
    if training.turns:
        log.info("Input turns is who spoke when, from the catalog")
    if setup.settings.reads_word_cues():
        log.info("Input words is a few cues from the dataset's text, where it has any")
    for role, recipe in training.recipes.items():
        missing = setup.whole.missing_shares(role).mean()
        say = log.warning if missing > 0.9 else log.info
        say("Input %s is %s; %.0f%% of it is masked", role, recipe.name, 100 * missing)


def _new_folder(head: str) -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path("runs", f"{head}-{number:03d}")).mkdir(parents=True)
            break
    return path


def _refuse_another_run(run: Run, wanted: Config) -> None:
    """The cache and the head's file may have moved. All that decides the weights must be the same."""
    stored = run.config
    differing = [name for name in ("code", "version", "seed", "data") if getattr(stored, name) != getattr(wanted, name)]
    if name_of(stored.head) != name_of(wanted.head):
        differing = ["head"]
    elif stored.code == wanted.code:
        settings = HEADS.find(wanted.head).Settings.from_stored(stored.settings).model_dump(mode="json")
        differing += [name for name, value in wanted.settings.items() if settings[name] != value]
    if differing:
        raise InputError(f"{run.path} holds a run with other {', '.join(differing)}. Choose another --out.")
