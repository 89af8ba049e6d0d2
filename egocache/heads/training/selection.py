"""Choosing among the states that training passes through, on the tuning split."""

from torch import Tensor, nn

from egocache.heads.runs.scorer import fit_platt
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.heads.training.checkpoint import Record


def judge(logits: Tensor, labels: Tensor) -> Record:
    slope, offset = fit_platt(logits, labels)
    loss = nn.functional.binary_cross_entropy_with_logits(slope * logits + offset, labels)
    return {"tuning_loss": loss.item(), "tuning_map": mean_average_precision(labels.numpy(), logits.numpy())}


def best_record(history: list[Record]) -> Record:
    """By the tuning split's loss after calibration, which is steadier than its mAP; without one, the last."""
    return min(reversed(history), key=lambda record: record.get("tuning_loss", 0), default={"epoch": 0})
