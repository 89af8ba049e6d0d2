"""The state of unfinished training, in one file that is replaced whole."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from egocache.heads.runs.run import read_tensors, write_tensors

Record = dict[str, Any]


class Checkpoint(NamedTuple):
    last: dict[str, Tensor]
    best: dict[str, Tensor]
    history: list[Record]

    def save(self, path: Path, optimiser: torch.optim.Optimizer) -> None:
        parts = {"last": self.last, "best": self.best, **optimiser.state_dict()["state"]}
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        write_tensors(path, tensors, self.history)

    @classmethod
    def restore(cls, path: Path, optimiser: torch.optim.Optimizer) -> "Checkpoint":
        """Sets the optimiser's state, and returns the rest."""
        tensors, history = read_tensors(path)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        last, best = parts.pop("last"), parts.pop("best")
        optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(i): state for i, state in parts.items()}})
        return cls(last, best, history)
