"""The fine-tuning loop. It goes in legs, each with its own seed and a checkpoint, so resuming is exact."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from egocache.finetuning.classifier import Classifier
from egocache.finetuning.settings import FineTuneSettings
from egocache.heads.batching import bucket
from egocache.heads.training.checkpoint import Checkpoint, Record
from egocache.heads.training.selection import best_record, judge
from egocache.pipeline.backbones.roberta.context_tokens import Context
from egocache.support.errors import EgocacheError
from egocache.support.hardware import computing_in, training_dtype, upload
from egocache.support.terminal import log, progress

_LEGS_PER_EPOCH = 2
_WARM_UP_SHARE = 0.1
_MAX_GRADIENT_NORM = 1.0


class Rows(NamedTuple):
    contexts: list[Context]
    labels: Tensor  # [row], float32

    def batches(self, batch_size: int, rng: np.random.Generator | None = None) -> list[list[int]]:
        return bucket([len(context.ids) for context in self.contexts], batch_size, rng)


class Trainer:
    def __init__(self, model: Classifier, settings: FineTuneSettings, device: torch.device) -> None:
        self._model, self._settings, self._device = model.to(device), settings, device
        new, trained = model.new_parameters(), model.trained().values()
        self._peak_rates = settings.learning_rate, settings.new_learning_rate
        groups = [{"params": [p for p in trained if (p in new) == is_new]} for is_new in (False, True)]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self._dtype = training_dtype(device, is_mixed=settings.precision == "auto")

    def fit(self, training: Rows, tuning: Rows, checkpoint: Path, seed: int) -> list[Record]:
        """Train to the end, from the checkpoint if there is one. The model is left with the best leg's weights."""
        best: dict[str, Tensor] = {}
        history: list[Record] = []
        if checkpoint.exists():
            last, best, history = Checkpoint.restore(checkpoint, self._optimiser)
            self._model.assign(last)
            log.info("Resuming after epoch %g", history[-1]["epoch"])

        legs = self._legs(training, seed)
        step_count, step = sum(map(len, legs)), sum(map(len, legs[: len(history)]))
        with progress("Fine-tuning", step_count - step, "batches") as advance:
            for leg in legs[len(history) :]:
                torch.manual_seed(int(np.random.default_rng([seed, step]).integers(2**63)))
                losses = []
                for batch in leg:
                    losses.append(self._step(training, batch, (step + 0.5) / step_count))
                    step += 1
                    advance(1)
                if not math.isfinite(loss := torch.stack(losses).mean().item()):
                    raise EgocacheError(f"The loss became {loss}. Try a lower learning_rate, with another --out.")
                epoch = round(step / step_count * self._settings.epochs, 2)
                history.append({"epoch": epoch, "loss": loss} | (self._judge(tuning) if tuning.contexts else {}))
                log.info("  ".join(f"{name} {value:.4g}" for name, value in history[-1].items() if value is not None))
                last = {name: parameter.detach().clone() for name, parameter in self._model.trained().items()}
                if best_record(history) is history[-1]:
                    best = {name: tensor.clone() for name, tensor in last.items()}
                Checkpoint(last, best, history).save(checkpoint, self._optimiser)
        self._model.assign(best)
        return history

    def _legs(self, training: Rows, seed: int) -> list[list[list[int]]]:
        legs = []
        for epoch in range(self._settings.epochs):
            batches = training.batches(self._settings.batch_size, np.random.default_rng([seed, epoch]))
            size = math.ceil(len(batches) / _LEGS_PER_EPOCH)
            legs += [batches[start : start + size] for start in range(0, len(batches), size)]
        return legs

    def _step(self, training: Rows, batch: list[int], share_done: float) -> Tensor:
        scale = min(share_done / _WARM_UP_SHARE, (1 - share_done) / (1 - _WARM_UP_SHARE))
        for group, peak in zip(self._optimiser.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * scale
        self._model.train()
        logits = self._logits(training, batch)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, upload(training.labels[batch], self._device))
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        self._optimiser.step()
        return loss.detach()

    def _judge(self, tuning: Rows) -> Record:
        self._model.eval()
        logits = torch.zeros_like(tuning.labels)
        with torch.no_grad():
            for batch in tuning.batches(self._settings.batch_size):
                logits[batch] = self._logits(tuning, batch).cpu()
        return judge(logits, tuning.labels)

    def _logits(self, rows: Rows, batch: Sequence[int]) -> Tensor:
        with computing_in(self._device, self._dtype):
            return self._model([rows.contexts[index] for index in batch])
