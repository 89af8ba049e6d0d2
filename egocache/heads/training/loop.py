"""The training loop. Each epoch's randomness comes from the seed and its number, so resuming is exact."""

import json
import math
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from egocache.cache_schema.dataset import UtteranceDataset
from egocache.heads.batching import batches
from egocache.heads.batching.in_memory import InMemory, in_memory_if_small
from egocache.heads.runs.run import Run, write_tensors
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.checkpoint import Checkpoint, Record
from egocache.heads.training.overconfidence import swap_shares, swapped
from egocache.heads.training.selection import best_record, judge
from egocache.support.errors import EgocacheError
from egocache.support.files import write_atomically
from egocache.support.hardware import computing_in, training_dtype
from egocache.support.terminal import log, progress


def fit(scorer: Scorer, training: UtteranceDataset, tuning: UtteranceDataset, run: Run, seed: int) -> None:
    """Train to the end, from the run's checkpoint if it has one, and store the best epoch's weights."""
    settings = scorer.head.settings
    swaps = swap_shares(training, tuning) if settings.swap_overconfident else {}
    whole = training.subset([*training.examples, *tuning.examples])
    if any(parameter.requires_grad for parameter in scorer.parameters()):
        _optimise(scorer, training, tuning, swaps, run, seed)
        if settings.final_epochs and len(tuning):
            _finish_on(whole, scorer, swaps, seed)
    else:
        with scorer.blamed():
            scorer.head.fit(training)
    if settings.calibrate:
        torch.manual_seed(seed)
        is_unseen = len(tuning) > 0 and not settings.final_epochs
        logits = scorer.logits(tuning) if is_unseen else scorer.logits(whole, partial(swapped, shares=swaps))
        scorer.calibrate(logits.utterances, _labels(tuning if is_unseen else whole), may_sharpen=is_unseen)
    write_tensors(run.weights, scorer.state_dict())
    run.checkpoint.unlink(missing_ok=True)


def _optimiser(scorer: Scorer) -> torch.optim.Optimizer:
    settings = scorer.head.settings
    return torch.optim.AdamW(
        scorer.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )


def _finish_on(data: UtteranceDataset, scorer: Scorer, swaps: Mapping[str, float], seed: int) -> None:
    """These epochs store no checkpoint: after an interruption they start again from the best weights."""
    settings, optimiser, held = scorer.head.settings, _optimiser(scorer), in_memory_if_small(data, scorer.slope.device)
    log.info("Finishing with %d epochs on all of train, the tuning split included", settings.final_epochs)
    for epoch in range(settings.final_epochs):
        optimiser.param_groups[0]["lr"] /= 2  # no selection follows, so the weights must settle
        _train_epoch(scorer, optimiser, held, swaps, seed, settings.epochs + 1 + epoch)


def _optimise(
    scorer: Scorer,
    training: UtteranceDataset,
    tuning: UtteranceDataset,
    swaps: Mapping[str, float],
    run: Run,
    seed: int,
) -> None:
    settings, optimiser = scorer.head.settings, _optimiser(scorer)
    if run.checkpoint.exists():
        last, best, history = Checkpoint.restore(run.checkpoint, optimiser)
        scorer.load_state_dict(last)
        log.info("Resuming after epoch %d", len(history))
    else:
        with scorer.blamed():
            scorer.head.fit(training)
        best, history = {}, []

    held_training, held_tuning = (in_memory_if_small(data, scorer.slope.device) for data in (training, tuning))
    while len(history) < settings.epochs and len(history) - best_record(history)["epoch"] < settings.patience:
        started_s = time.perf_counter()
        record: Record = {"epoch": len(history) + 1}
        record["loss"] = _train_epoch(scorer, optimiser, held_training, swaps, seed, record["epoch"])
        if len(tuning):
            record |= judge(scorer.logits(held_tuning).utterances, _labels(tuning))
        log.info("  ".join(f"{name} {value:.4g}" for name, value in record.items() if value is not None))
        history.append(record | {"seconds": round(time.perf_counter() - started_s, 3)})
        if best_record(history)["epoch"] == len(history):
            best = {name: tensor.clone() for name, tensor in scorer.state_dict().items()}
        write_atomically(run.metrics, "".join(json.dumps(record) + "\n" for record in history).encode())
        Checkpoint(scorer.state_dict(), best, history).save(run.checkpoint, optimiser)

    scorer.load_state_dict(best)


def _train_epoch(
    scorer: Scorer,
    optimiser: torch.optim.Optimizer,
    data: UtteranceDataset | InMemory,
    swaps: Mapping[str, float],
    seed: int,
    epoch: int,
) -> float:
    settings, device = scorer.head.settings, scorer.slope.device
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    scorer.train()
    total = torch.zeros((), device=device)
    with progress(f"Epoch {epoch}", len(data), "utterances") as advance:
        for batch in batches(data, settings.batch_size, device, rng, settings.pool_batches):
            optimiser.zero_grad()
            with scorer.blamed():
                with computing_in(device, training_dtype(device, settings.mixed_precision)):
                    loss = scorer.head.loss(swapped(batch, swaps))
                loss.backward()
            nn.utils.clip_grad_norm_(scorer.parameters(), settings.max_gradient_norm, foreach=True)
            optimiser.step()
            total += loss.detach() * len(batch.ids)
            advance(len(batch.ids))
    if not math.isfinite(mean := total.item() / len(data)):
        raise EgocacheError(f"The loss became {mean} in epoch {epoch}. Try a lower learning_rate.")
    return mean


def _labels(data: UtteranceDataset) -> Tensor:
    return torch.tensor([example.label for example in data.examples], dtype=torch.float32)
