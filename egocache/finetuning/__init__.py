"""Fine-tuning a backbone on the training split. The result is a weights folder for that backbone's stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.support.errors import InputError

if TYPE_CHECKING:
    from egocache.cache_schema.cache import Cache


@dataclass(frozen=True)
class FineTuned:
    weights: str
    training_utterances: int
    tuning_utterances: int
    epoch: float  # how far training had got when the weights that were kept were taken
    tuning_map: float | None  # None unless the tuning split has both labels
    extract_command: str

    def describe(self) -> str:
        score = f", with {self.tuning_map:.1f} mAP on the tuning split" if self.tuning_map is not None else ""
        return (
            f"Fine-tuned on {self.training_utterances:,} utterances. {self.weights} holds the weights after "
            f"epoch {self.epoch:.3g}{score}.\nExtract with them:\n  {self.extract_command}"
        )


def finetune(name: str, cache: "Cache", out: Path, settings: Mapping[str, object], seed: int, device: str) -> FineTuned:
    """Val is never read. If `out` holds this same fine-tuning, it is resumed, or left alone if it has finished."""
    if name != "roberta":
        raise InputError(f"'{name}' cannot be fine-tuned. Choose from: roberta.")
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed}: give a whole number from 0 up to 2^63.")
    from egocache.finetuning.roberta import finetune_roberta  # imports torch

    return finetune_roberta(cache, out, settings, seed, device)
