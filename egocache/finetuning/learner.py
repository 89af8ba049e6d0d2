"""The batches, loss and schedule with which the training loop fine-tunes RoBERTa."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from egocache.finetuning.classifier import Classifier
from egocache.finetuning.settings import FineTuneSettings
from egocache.heads.batching import bucket
from egocache.heads.training.loop import Learner
from egocache.pipeline.backbones.roberta.context_tokens import Context
from egocache.support.hardware import computing_in, training_dtype, upload
from egocache.support.terminal import progress

_ROUNDS_PER_EPOCH = 2
_WARM_UP_SHARE = 0.1


class Rows(NamedTuple):
    contexts: list[Context]
    labels: Tensor  # [row], float32

    def batches(self, batch_size: int, rng: np.random.Generator | None = None) -> list[list[int]]:
        return bucket([len(context.ids) for context in self.contexts], batch_size, rng)


class ClassifierLearner(Learner[list[int]]):
    """Each round is half an epoch. The learning rates rise and then fall linearly."""

    model: Classifier

    def __init__(
        self,
        model: Classifier,
        settings: FineTuneSettings,
        training: Rows,
        tuning: Rows,
        seed: int,
        device: torch.device,
    ) -> None:
        self.model, self.device = model.to(device), device
        self.dtype = training_dtype(device, is_mixed=settings.precision == "auto")
        new, trained = model.new_parameters(), model.trained().values()
        groups = [{"params": [p for p in trained if (p in new) == is_new]} for is_new in (False, True)]
        self.optimiser = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self._settings, self._training, self._tuning, self._seed = settings, training, tuning, seed

        self._rounds = []
        for epoch in range(settings.epochs):
            batches = training.batches(settings.batch_size, np.random.default_rng([seed, epoch]))
            size = math.ceil(len(batches) / _ROUNDS_PER_EPOCH)
            self._rounds += [batches[start : start + size] for start in range(0, len(batches), size)]
        self._steps_before = [0, *accumulate(map(len, self._rounds))]  # each round, and then the end
        self.round_ends = [round(n / self._steps_before[-1] * settings.epochs, 2) for n in self._steps_before[1:]]

    def batches(self, round_index: int) -> Iterator[tuple[list[int], int]]:
        first_step, batches = self._steps_before[round_index], self._rounds[round_index]
        torch.manual_seed(int(np.random.default_rng([self._seed, first_step]).integers(2**63)))
        peaks = self._settings.learning_rate, self._settings.new_learning_rate
        with progress(f"Fine-tuning to epoch {self.round_ends[round_index]:g}", len(batches), "batches") as advance:
            for step, batch in enumerate(batches, start=first_step):
                share_done = (step + 0.5) / self._steps_before[-1]
                scale = min(share_done / _WARM_UP_SHARE, (1 - share_done) / (1 - _WARM_UP_SHARE))
                for group, peak in zip(self.optimiser.param_groups, peaks, strict=True):
                    group["lr"] = peak * scale
                yield batch, len(batch)
                advance(1)

    def loss(self, batch: list[int]) -> Tensor:
        logits = self.model([self._training.contexts[row] for row in batch])
        return nn.functional.binary_cross_entropy_with_logits(logits, upload(self._training.labels[batch], self.device))

    def tuning_logits(self) -> tuple[Tensor, Tensor] | None:
        if not self._tuning.contexts:
            return None
        self.model.eval()
        logits = torch.zeros_like(self._tuning.labels)
        with torch.no_grad(), computing_in(self.device, self.dtype):
            for batch in self._tuning.batches(self._settings.batch_size):
                logits[batch] = self.model([self._tuning.contexts[row] for row in batch]).cpu()
        return logits, self._tuning.labels

    def state(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.model.trained().items()}
