"""Features from a fine-tuned backbone know their training rows' labels better than any other row's.

A head that trusted them that far would neglect its other inputs. So in training, a share of rows get another row's
features, which leaves them as telling as they are on the tuning split, which the backbone was not trained on.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.batch import Batch, Stream
from egocache.cache_schema.dataset import UtteranceDataset
from egocache.cache_schema.views import View
from egocache.support.terminal import log

_PROBE_ROWS = 4000
_FEWEST_ROWS = 20
_RIDGE = 1.0  # for each row, on standardised features


def swap_shares(training: UtteranceDataset, tuning: UtteranceDataset) -> dict[str, float]:
    """For each input that was fitted on labels, the share of training rows to swap."""
    shares = {}
    for role, recipe in tuning.recipes.items():
        if any(each.fitted_on for each in recipe.lineage) and min(len(training), len(tuning)) >= _FEWEST_ROWS:
            seen, unseen = probe_correlations(training, tuning, role)
            # Swapping a share p scales a correlation by 1 - p.
            shares[role] = float(np.clip(1 - unseen / seen, 0, 1)) if seen > 0 else 0.0
            log.info(
                "Input %s is fine-tuned. Its correlation with the label is %.2f on training rows and %.2f on tuning "
                "rows, so %.0f%% of it is swapped between training rows",
                *(role, seen, unseen, 100 * shares[role]),
            )
    return shares


def probe_correlations(training: UtteranceDataset, tuning: UtteranceDataset, role: str) -> tuple[float, float]:
    """Of a linear probe with the label. Fitted on half of the training rows; tried on the rest and on tuning.

    The rows are in order of group, or the probe would know the other half's speakers and topics, and not tuning's.
    """
    (features, labels), (unseen, unseen_labels) = _pooled(training, role), _pooled(tuning, role)
    mean, scale = features.mean(axis=0), features.std(axis=0).clip(min=1e-4)
    features, unseen = (features - mean) / scale, (unseen - mean) / scale
    half = len(labels) // 2
    gram = features[:half].T @ features[:half] + _RIDGE * half * np.eye(features.shape[1])
    weights = np.linalg.solve(gram, features[:half].T @ (labels[:half] - labels[:half].mean()))
    return _correlation(features[half:] @ weights, labels[half:]), _correlation(unseen @ weights, unseen_labels)


def _pooled(data: UtteranceDataset, role: str) -> tuple[np.ndarray, np.ndarray]:
    examples = [data.examples[row] for row in np.random.default_rng(0).permutation(len(data))[:_PROBE_ROWS]]
    examples.sort(key=lambda example: (data.cache.clip(example.clip).group, example.span.start_ms))
    rows = [
        View(pool="mean").read(data.cache.entry(data.recipes[role], e.clip), e.span).values.ravel() for e in examples
    ]
    return np.array(rows, dtype=np.float64), np.array([example.label for example in examples], dtype=np.float64)


def _correlation(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.mean((left - left.mean()) * (right - right.mean())) / max(left.std() * right.std(), 1e-12))


def swapped(batch: Batch, shares: Mapping[str, float]) -> Batch:
    for role, share in shares.items():
        rows = torch.arange(len(batch.ids), device=batch.labels.device)
        batch = batch.replacing(
            role, _rows(batch[role], rows.where(torch.rand_like(batch.labels) >= share, rows.roll(1)))
        )
    return batch


def _rows(stream: Stream, rows: Tensor) -> Stream:
    extras = {name: column[rows] for name, column in stream.extras.items()}
    return Stream(stream.values[rows], stream.present[rows], stream.valid[rows], stream.frame[rows], extras)
