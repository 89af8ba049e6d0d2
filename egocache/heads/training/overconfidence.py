"""Keeps a head from relying too much on a fine-tuned input.

A fine-tuned backbone predicts its own training rows' labels better than any other row's, and a head that trusted it
that far would neglect its other inputs. So in training, some rows get another row's features: enough of them to make
the input only as informative as it is on the tuning split, which the backbone was not trained on.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.dataset import Batch, Stream, UtteranceDataset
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
            seen, unseen = _probe_correlations(training, tuning, role)
            # Swapping a share p scales a correlation by 1 - p.
            shares[role] = float(np.clip(1 - unseen / seen, 0, 1)) if seen > 0 else 0.0
            evidence = f"Its correlation with the label is {seen:.2f} on training rows and {unseen:.2f} on tuning rows"
            log.info("Input %s is fine-tuned. %s, so %.0f%% of it is swapped", role, evidence, 100 * shares[role])
    return shares


def _probe_correlations(training: UtteranceDataset, tuning: UtteranceDataset, role: str) -> tuple[float, float]:
    """A linear probe's correlation with the label, on training rows and on tuning rows.

    It is fitted on one half of the training rows, and tried on the other half.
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
    view, recipe = View(pool="mean"), data.recipes[role]
    rows = [view.read(data.cache.entry(recipe, clip), span).values.ravel() for clip, span, _ in examples]
    return np.array(rows, dtype=np.float64), np.array([example.label for example in examples], dtype=np.float64)


def _correlation(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.mean((left - left.mean()) * (right - right.mean())) / max(left.std() * right.std(), 1e-12))


def swapped(batch: Batch, shares: Mapping[str, float], previous: Batch | None = None) -> Batch:
    """Gives each role's share of the rows another row's features. A row that is alone takes the previous batch's."""
    donors = previous if previous and len(batch.ids) == 1 else batch
    for role, share in shares.items():
        batch = batch.replacing(role, _mixed(batch[role], donors[role], torch.rand_like(batch.labels) < share))
    return batch


def _mixed(own: Stream, donors: Stream, is_swapped: Tensor) -> Stream:
    """Row n takes from the donors' row n - 1, and keeps its own length: the donor's steps are cut or repeated."""
    rows, *places = torch.meshgrid([torch.arange(n, device=is_swapped.device) for n in own.valid.shape], indexing="ij")
    source = tuple(index % size for index, size in zip((rows - 1, *places), donors.valid.shape, strict=True))

    def mix(ours: Tensor, theirs: Tensor) -> Tensor:
        return theirs[source].where(is_swapped.view(-1, *[1] * (ours.ndim - 1)), ours)

    values, present = mix(own.values, donors.values), mix(own.present, donors.present)
    extras = {name: mix(column, donors.extras[name]) for name, column in own.extras.items()}
    return Stream(values, present, own.valid, own.frame, extras).masked(own.valid)
