"""The training loop, for heads and for fine-tuning, and the folder that it writes to.

Training goes in rounds, of an epoch or a part of one. After each round the model is scored on the tuning split and a
checkpoint is saved. A round's randomness comes from the seed and the round's number, so resuming is exact.
"""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from torch import Tensor, nn

from egocache.heads.runs.run import read_tensors, write_tensors
from egocache.heads.runs.scorer import fit_platt
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.support.errors import EgocacheError, InputError
from egocache.support.files import remove_abandoned
from egocache.support.hardware import computing_in
from egocache.support.locks import file_lock
from egocache.support.terminal import log

Record = dict[str, Any]  # one round's losses, tuning mAP and time


@dataclass(frozen=True)
class Learner:
    """A model, and how it learns from its data."""

    model: nn.Module
    optimiser: torch.optim.Optimizer
    dtype: torch.dtype  # of matrix products
    round_ends: list[float]  # the number of epochs that are done when each round ends
    batches: Callable[[int], Iterable[tuple[Any, int]]]  # seeds a round, and gives each of its batches with its size
    loss: Callable[[Any], Tensor]  # of a batch
    tuning_logits: Callable[[], Tensor]
    tuning_labels: Tensor  # empty if there is no tuning split
    patience: float = math.inf  # rounds without a gain before stopping
    max_gradient_norm: float = 1.0
    explaining_errors: Callable[[], AbstractContextManager[None]] = nullcontext  # of the forward and backward pass


def train_to_best(learner: Learner, checkpoint: Path, on_round: Callable[[list[Record]], None]) -> list[Record]:
    """Trains to the end, from the checkpoint if there is one, and leaves the model with its best round's weights.

    `on_round` gets the history whenever it has been saved, and the whole history is returned.
    """
    model, optimiser = learner.model, learner.optimiser
    saved: dict[str, dict[str, Tensor]] = defaultdict(dict)  # "last", "best", and each parameter's moments by its index
    history: list[Record] = []
    if checkpoint.exists():
        tensors, history = read_tensors(checkpoint)
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            saved[part][name] = tensor
        model.load_state_dict(saved["last"])
        moments = {int(part): state for part, state in saved.items() if part.isdecimal()}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        log.info("Resuming after epoch %g", history[-1]["epoch"])
        on_round(history)

    for index in range(len(history), len(learner.round_ends)):
        if history and index - 1 - history.index(best_record(history)) >= learner.patience:
            break
        started_s = time.perf_counter()
        record: Record = {"epoch": learner.round_ends[index], "loss": train_round(learner, index)}
        if len(labels := learner.tuning_labels):
            logits = learner.tuning_logits()
            slope, offset = fit_platt(logits, labels)  # so that the loss judges the ranking, and not the confidence
            loss = nn.functional.binary_cross_entropy_with_logits(slope * logits + offset, labels)
            record |= {"tuning_loss": loss.item(), "tuning_map": mean_average_precision(labels.numpy(), logits.numpy())}
        log.info("  ".join(f"{name} {value:.4g}" for name, value in record.items() if value is not None))
        record["seconds"] = round(time.perf_counter() - started_s, 3)
        history.append(record)
        if best_record(history) is record:
            saved["best"] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        parts = {"last": model.state_dict(), "best": saved["best"], **optimiser.state_dict()["state"]}
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        write_tensors(checkpoint, tensors, history)
        on_round(history)

    model.load_state_dict(saved["best"])
    return history


def train_round(learner: Learner, index: int) -> float:
    """Returns the mean loss."""
    learner.model.train()
    device = next(learner.model.parameters()).device
    total, row_count = torch.zeros((), device=device), 0
    for batch, size in learner.batches(index):
        learner.optimiser.zero_grad()
        with learner.explaining_errors():
            with computing_in(device, learner.dtype):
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


def checked_folder(out: str | os.PathLike[str], marker: str, kind: str) -> Path:
    """Refuses a folder that holds anything but an earlier attempt, which the file named `marker` identifies."""
    if re.match(r"[a-z][a-z0-9]+:/", str(out)):  # a Path has lost the second slash
        raise InputError("--out is an address. Name a local folder.")
    folder = Path(out).expanduser()
    is_in_use = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
    if is_in_use and not (folder / marker).is_file():
        raise InputError(f"{folder} exists and is not {kind}. Choose a new or empty folder for --out.")
    return folder


@contextmanager
def writing_to(folder: Path, tensorboard: bool) -> Iterator[Callable[[list[Record]], None]]:
    """Locks the folder. Yields a function that takes the history so far, and draws it for TensorBoard if wanted."""
    if tensorboard and not find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Install it with: pip install 'egocache[tensorboard]'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = file_lock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training into {folder}. Choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        remove_abandoned(folder)  # such as a checkpoint that a kill cut short
        yield partial(_draw, folder / "tensorboard") if tensorboard else lambda history: None


def _draw(folder: Path, history: list[Record]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, purge_step=1) as writer:  # these curves replace the shorter ones that were drawn before
        for step, record in enumerate(history, start=1):
            for name, value in record.items():
                if isinstance(value, int | float):
                    writer.add_scalar(name, value, step)
