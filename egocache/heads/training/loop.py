"""The training loop, for heads and for fine-tuning.

Training goes in rounds, of an epoch or a part of one. After each round the model is scored on the tuning split and a
checkpoint is saved. A round's randomness comes from the seed and the round's number, so resuming is exact.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from egocache.heads.runs.run import read_tensors, write_tensors
from egocache.heads.runs.scorer import fit_platt
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.support.errors import EgocacheError
from egocache.support.hardware import computing_in
from egocache.support.terminal import log

Rows = TypeVar("Rows")
Record = dict[str, Any]  # one round's losses, tuning mAP and time


class Learner(ABC, Generic[Rows]):
    """A model with its data. Set the attributes and write the abstract methods; `train_to_best` does the rest."""

    model: nn.Module
    optimiser: torch.optim.Optimizer
    device: torch.device
    dtype: torch.dtype  # of matrix products
    round_ends: list[float]  # the number of epochs that are done when each round ends
    patience: float = math.inf  # rounds without a gain before stopping
    max_gradient_norm: float = 1.0

    @abstractmethod
    def batches(self, round_index: int) -> Iterable[tuple[Rows, int]]:
        """Seeds the round, and gives each of its batches with the number of rows in it."""

    @abstractmethod
    def loss(self, batch: Rows) -> Tensor: ...

    @abstractmethod
    def tuning_logits(self) -> tuple[Tensor, Tensor] | None:
        """The tuning split's logits and labels, or None if there is no tuning split."""

    def state(self) -> dict[str, Tensor]:
        """The part of the model that training changes."""
        return self.model.state_dict()

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Surrounds the forward and backward pass."""
        return nullcontext()


def train_to_best(learner: Learner[Rows], checkpoint: Path, on_round: Callable[[list[Record]], None]) -> list[Record]:
    """Trains to the end, from the checkpoint if there is one, and leaves the model with its best round's weights.

    `on_round` gets the history whenever it has been saved, and the whole history is returned.
    """
    best: dict[str, Tensor] = {}
    history: list[Record] = []
    if checkpoint.exists():
        best, history = _restore(learner, checkpoint)
        log.info("Resuming after epoch %g", history[-1]["epoch"])
        on_round(history)

    for index in range(len(history), len(learner.round_ends)):
        if history and index - 1 - history.index(best_record(history)) >= learner.patience:
            break
        started_s = time.perf_counter()
        record: Record = {"epoch": learner.round_ends[index], "loss": train_round(learner, index)}
        if tuning := learner.tuning_logits():
            record |= _tuning_scores(*tuning)
        log.info("  ".join(f"{name} {value:.4g}" for name, value in record.items() if value is not None))
        record["seconds"] = round(time.perf_counter() - started_s, 3)
        history.append(record)
        if best_record(history) is record:
            best = {name: tensor.clone() for name, tensor in learner.state().items()}
        parts = {"last": learner.state(), "best": best, **learner.optimiser.state_dict()["state"]}
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        write_tensors(checkpoint, tensors, history)
        on_round(history)

    learner.model.load_state_dict(best, strict=False)
    return history


def train_round(learner: Learner[Rows], index: int) -> float:
    """Returns the mean loss."""
    learner.model.train()
    total, row_count = torch.zeros((), device=learner.device), 0
    for batch, size in learner.batches(index):
        learner.optimiser.zero_grad()
        with learner.explaining_errors():
            with computing_in(learner.device, learner.dtype):
                loss = learner.loss(batch)
            loss.backward()
        nn.utils.clip_grad_norm_(learner.model.parameters(), learner.max_gradient_norm, foreach=True)
        learner.optimiser.step()
        total += loss.detach() * size
        row_count += size
    if not math.isfinite(mean := total.item() / row_count):
        raise EgocacheError(f"The loss became {mean}. Try a lower learning_rate, with another --out.")
    return mean


def best_record(history: list[Record]) -> Record:
    """The round with the lowest tuning loss, which is steadier than tuning mAP. Without a tuning split, the last."""
    return min(reversed(history), key=lambda record: record.get("tuning_loss", 0))


def _restore(learner: Learner[Rows], checkpoint: Path) -> tuple[dict[str, Tensor], list[Record]]:
    """Sets the model's and the optimiser's state. Returns the best state so far, and the history."""
    tensors, history = read_tensors(checkpoint)
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = tensor
    learner.model.load_state_dict(parts["last"], strict=False)
    moments = {int(part): state for part, state in parts.items() if part.isdecimal()}
    learner.optimiser.load_state_dict(learner.optimiser.state_dict() | {"state": moments})
    return parts["best"], history


def _tuning_scores(logits: Tensor, labels: Tensor) -> Record:
    slope, offset = fit_platt(logits, labels)  # so that the loss judges the ranking, and not the confidence
    loss = nn.functional.binary_cross_entropy_with_logits(slope * logits + offset, labels)
    return {"tuning_loss": loss.item(), "tuning_map": mean_average_precision(labels.numpy(), logits.numpy())}
