"""Fits a head: statistics, epochs, final epochs and calibration."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.heads.batching import batches
from egocache.heads.batching.in_memory import in_memory_if_small
from egocache.heads.runs.run import Run, write_tensors
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.loop import Learner, Record, train_round, train_to_best
from egocache.heads.training.overconfidence import swap_shares, swapped
from egocache.support.hardware import training_dtype
from egocache.support.terminal import log, progress


class HeadLearner(Learner[Batch]):
    """Each round is an epoch."""

    model: Scorer

    def __init__(
        self,
        scorer: Scorer,
        training: UtteranceDataset,
        tuning: UtteranceDataset,
        swaps: Mapping[str, float],
        seed: int,
    ) -> None:
        self._settings = settings = scorer.head.settings
        self.model, self.device = scorer, scorer.slope.device
        self.dtype = training_dtype(self.device, settings.mixed_precision)
        self.optimiser = torch.optim.AdamW(
            scorer.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.round_ends = list(range(1, settings.epochs + 1))
        self.patience, self.max_gradient_norm = settings.patience, settings.max_gradient_norm
        self._training, self._tuning = (in_memory_if_small(data, self.device) for data in (training, tuning))
        self._tuning_labels, self._swaps, self._seed = _labels(tuning), swaps, seed

    def batches(self, round_index: int) -> Iterator[tuple[Batch, int]]:
        epoch, previous = round_index + 1, None
        rng = np.random.default_rng([self._seed, epoch])
        torch.manual_seed(int(rng.integers(2**63)))
        with progress(f"Epoch {epoch}", len(self._training), "utterances") as advance:
            for batch in batches(
                self._training, self._settings.batch_size, self.device, rng, self._settings.pool_batches
            ):
                yield swapped(batch, self._swaps, previous), len(batch.ids)
                previous = batch
                advance(len(batch.ids))

    def loss(self, batch: Batch) -> Tensor:
        return self.model.head.loss(batch)

    def tuning_logits(self) -> tuple[Tensor, Tensor] | None:
        return (self.model.logits(self._tuning).utterances, self._tuning_labels) if len(self._tuning) else None

    def explaining_errors(self) -> AbstractContextManager[None]:
        return self.model.blamed()


def fit(
    scorer: Scorer,
    training: UtteranceDataset,
    tuning: UtteranceDataset,
    run: Run,
    seed: int,
    on_epoch: Callable[[list[Record]], None],
) -> None:
    """Trains to the end, from the run's checkpoint if it has one, and stores the weights in the run."""
    settings = scorer.head.settings
    swaps = swap_shares(training, tuning) if settings.swap_overconfident else {}
    whole = training.subset([*training.examples, *tuning.examples])
    if not run.checkpoint.exists():
        with scorer.blamed():
            scorer.head.fit(training)

    if any(parameter.requires_grad for parameter in scorer.parameters()):
        train_to_best(HeadLearner(scorer, training, tuning, swaps, seed), run.checkpoint, on_epoch)
        if settings.final_epochs and len(tuning):
            # These store no checkpoint: after an interruption they start again from the best weights.
            log.info("Finishing with %d epochs on all of train, the tuning split included", settings.final_epochs)
            learner = HeadLearner(scorer, whole, tuning.subset([]), swaps, seed)
            for index in range(settings.final_epochs):
                learner.optimiser.param_groups[0]["lr"] /= 2  # no selection follows, so the weights must settle
                train_round(learner, settings.epochs + index)

    if settings.calibrate:
        torch.manual_seed(seed)
        if len(tuning) and not settings.final_epochs:
            scorer.calibrate(scorer.logits(tuning).utterances, _labels(tuning), may_sharpen=True)
        else:
            logits = scorer.logits(whole, partial(swapped, shares=swaps))
            scorer.calibrate(logits.utterances, _labels(whole), may_sharpen=False)
    write_tensors(run.weights, scorer.state_dict())
    run.checkpoint.unlink(missing_ok=True)


def _labels(data: UtteranceDataset) -> Tensor:
    return torch.tensor([example.label for example in data.examples], dtype=torch.float32)
