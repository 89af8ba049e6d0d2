"""What every head must do, as a check that its author can run: `check_head("my_head.py", egocache.open("cache"))`."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Batch, UtteranceDataset, select
from egocache.cache_schema.views import TURNS
from egocache.heads.head import Head, dataset_for
from egocache.heads.inputs import find_recipes, settings_for
from egocache.heads.runs.scorer import Scorer
from egocache.support.errors import EgocacheError
from egocache.support.terminal import some

_UTTERANCES = 8
_TRAINING_STEPS = 8  # a layer that starts at zero, or a stream that is dropped at random, hides a gradient for a few
_is_close = partial(torch.allclose, rtol=1e-3, atol=1e-3, equal_nan=True)  # for logits


class ContractError(EgocacheError):
    """A head that would train or score wrongly."""


def check_head(head: str | os.PathLike[str], cache: Cache, settings: Mapping[str, object] | None = None) -> None:
    """Tries a head on a few training utterances, from the shortest to the longest. Writes nothing.

    Raises `ContractError`, which lists every promise that the head breaks.
    """
    head, given = os.fspath(head), settings or {}
    parsed = settings_for(cache, head, given)
    recipes = find_recipes(cache, head, parsed, given)
    examples = sorted(select(cache, "train", labelled=True, unknown_speakers=False), key=lambda e: len(e.frames))
    places = torch.linspace(0, len(examples) - 1, _UTTERANCES).round().long().unique()
    training = dataset_for(parsed, cache, recipes, [examples[place] for place in places.tolist()])
    scoring = training.reading(role for role in recipes if not parsed.roles()[role].training_only)

    def build(seed: int) -> Head:
        torch.manual_seed(seed)
        return Scorer(head, parsed.model_dump(mode="json"), recipes).head

    with torch.random.fork_rng(devices=[]):
        problems = list(_problems(build, training, scoring))
    if problems:
        raise ContractError("\n".join([f"Head {head} breaks its contract:", *(f"- {text}" for text in problems)]))


def _problems(build: Callable[[int], Head], training: UtteranceDataset, scoring: UtteranceDataset) -> Iterator[str]:
    rows = range(len(training))
    head, batch = build(0), scoring.collate([scoring[row] for row in rows])
    head.fit(training)
    if (shape := _logits(head, batch).shape) not in (batch.labels.shape, batch.frames.shape):
        yield f"`forward` gives {list(shape)}, not [batch] or [batch, frames], here {list(batch.frames.shape)}."
        return
    yield from _learning(head, training.collate([training[row] for row in rows]))

    logits = _logits(head, batch)
    if not (logits.isfinite().all() and _logits(head, _masked(batch)).isfinite().all()):
        yield "Its logits are not finite, at least when every step is masked. Never divide by a count that can be 0."
    if not _is_close(_logits(head, replace(batch, labels=1 - batch.labels)), logits):
        yield "Its logits change with the labels, or from call to call. Only `loss` may read labels or be random."
    for row in rows:
        alone = _logits(head, scoring.collate([scoring[row]]))[0]
        if not _is_close(alone, logits[row, : len(alone)] if alone.ndim else logits[row]):
            yield "An utterance's logits change with its batch or its padding. Mask with `present` and `valid`."
            break
    restored = build(1)
    restored.load_state_dict(head.state_dict())
    if not _is_close(_logits(restored, batch), logits):
        yield "It scores differently once saved and loaded. Keep all that is fitted or drawn in parameters or buffers."


def _learning(head: Head, batch: Batch) -> Iterator[str]:
    """Trains for a few steps to check the gradients. Later checks gain too: initial weights can hide a fault."""
    idle = {name: parameter for name, parameter in head.named_parameters() if parameter.requires_grad}
    if not idle:
        return
    optimiser = torch.optim.Adam(idle.values(), lr=1e-3)
    head.train()
    if not head.loss(_masked(batch)).isfinite():
        yield "Its loss is not finite when every step is masked."
    for step in range(_TRAINING_STEPS):
        optimiser.zero_grad()
        head.loss(batch).backward()
        if not all(p.grad.isfinite().all() for p in head.parameters() if p.grad is not None):
            yield "Its gradients are not finite."
            return
        idle = {name: p for name, p in idle.items() if p.grad is None or not p.grad.any()}
        optimiser.step()
        if step and not idle:
            return
    yield f"These parameters get no gradient: {some(list(idle))}."


def _masked(batch: Batch) -> Batch:
    """The batch with no face and no sound. Turns come from the catalog, and are never missing."""
    streams = {name: s if name == TURNS else s.masked(torch.tensor(False)) for name, s in batch.streams.items()}
    return replace(batch, streams=streams)


@torch.no_grad()
def _logits(head: Head, batch: Batch) -> Tensor:
    """The head's logits, with zeros on padding, which is never read."""
    logits = head.eval()(batch)
    return logits.where(batch.frames, 0) if logits.shape == batch.frames.shape else logits
