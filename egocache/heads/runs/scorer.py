"""A head with its calibration: what a run stores, and what turns features into probabilities."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, UtteranceDataset
from egocache.cache_schema.recipe import Recipe
from egocache.heads.batching import InMemory, batches
from egocache.heads.head import HEADS, Head, per_utterance
from egocache.support.errors import InputError
from egocache.support.registry import blamed

_SCORING_BATCH = 64


class Logits(NamedTuple):
    """A dataset's logits, in its order."""

    utterances: Tensor  # [utterance]
    frames: list[Tensor]  # each [frames]


class Scorer(nn.Module):
    slope: Tensor
    offset: Tensor

    def __init__(self, head: str, settings: Mapping[str, object], recipes: Mapping[str, Recipe]) -> None:
        super().__init__()
        head_class = HEADS.find(head)
        widths = {role: recipe.columns["values"].shape[-1] for role, recipe in recipes.items()}
        with blamed(head_class, f"Head {head} cannot be built from its inputs ({', '.join(widths) or 'none'})"):
            self.head: Head = head_class(head_class.Settings.from_stored(settings), widths)
        self.register_buffer("slope", torch.tensor(1.0))
        self.register_buffer("offset", torch.tensor(0.0))

    def blamed(self) -> AbstractContextManager[None]:
        """Put this around every call of the head: an error in a user's code is then reported with its line."""
        return blamed(type(self.head), f"Head {type(self.head).__name__} failed")

    @torch.no_grad()
    def logits(self, data: UtteranceDataset | InMemory, edit: Callable[[Batch], Batch] = lambda batch: batch) -> Logits:
        """The head's logits, before calibration. `edit` changes each batch before the head sees it."""
        self.eval()
        by_id: dict[str, tuple[Tensor, Tensor]] = {}
        for batch in batches(data, _SCORING_BATCH, self.slope.device):
            with self.blamed():  # a head that read the labels would get a perfect score
                output = self.head(replace(edit(batch), labels=torch.full_like(batch.labels, torch.nan)))
            logits = per_utterance(output, batch).cpu()
            if not logits.isfinite().all():
                raise InputError(
                    f"Head {type(self.head).__name__} gives logits that are not finite. Only `loss` may read the "
                    "labels, and an utterance may have no step that is present. `check_head` finds the cause."
                )
            frames = output.reshape(len(output), -1).expand_as(batch.frames).cpu()
            rows = zip(batch.ids, logits, frames, batch.frames.sum(1).tolist(), strict=True)
            by_id |= {name: (logit, row[:count]) for name, logit, row, count in rows}
        utterances, frame_rows = zip(*(by_id[example.id] for example in data.examples), strict=True)
        return Logits(torch.stack(utterances), list(frame_rows))

    def probabilities(self, logits: Tensor) -> npt.NDArray[np.float64]:
        return torch.sigmoid(self.slope.item() * logits.double() + self.offset.item()).numpy()


def fit_platt(logits: Tensor, labels: Tensor, may_sharpen: bool = True) -> tuple[float, float]:
    """The slope and offset that make logits those of true probabilities. The ranking never changes.

    A weak prior towards no change keeps both finite on a small or separable tuning split.
    Set `may_sharpen` only for unseen rows: training rows ask for more confidence than new ones bear out.
    """
    margins, signs = logits.double().numpy(), 2 * labels.double().numpy() - 1

    def loss(point: npt.NDArray[np.float64]) -> float:
        log_slope, offset = point
        return np.logaddexp(0, -signs * (np.exp(log_slope) * margins + offset)).sum() + point @ point / 2

    bounds = [(None, None if may_sharpen else 0), (None, None)]
    log_slope, offset = minimize(loss, np.zeros(2), jac="3-point", bounds=bounds, tol=1e-12).x
    return float(np.exp(log_slope)), float(offset)
