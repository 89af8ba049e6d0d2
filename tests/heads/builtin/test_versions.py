"""A built-in head's scores are part of every stored run. An edit that changes them must raise the head's `version`."""

import json
from pathlib import Path

import fabricated
import numpy as np
import pytest
import torch

import egocache
from egocache.heads.head import HEADS
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.setup import set_up

# By head and version. Add a line for a new version, and never edit one.
LOGITS = json.loads(Path(__file__).with_name("versions.json").read_text())


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    turns = [*fabricated.TURNS, ("a", 9, 40.5, 1)]  # longer than a window of 30 s
    return egocache.open(fabricated.build(tmp_path_factory.mktemp("versions"), ["train"], turns))


def logits_of(head, cache):
    """With weights that depend on their names alone, and not on the order in which layers are made."""
    setup = set_up(head, cache, {}, 0, False)
    # As in a run that is older than this setting.
    released = {name: value for name, value in setup.config.settings.items() if name != "words"}
    scorer = Scorer(head, released, setup.recipes)
    with torch.no_grad():
        for name, weights in scorer.named_parameters():
            draws = np.random.default_rng(list(name.encode())).normal(0, weights.shape[-1] ** -0.5, weights.shape)
            weights.copy_(torch.from_numpy(draws) + (weights == 1))  # normalisation layers start at 1
        if hasattr(scorer.head, "seed"):
            scorer.head.seed.zero_()
    return scorer.logits(setup.training).utterances.tolist()


@pytest.mark.parametrize("head", HEADS.names())
def test_a_version_always_gives_the_same_scores(head, cache):
    assert logits_of(head, cache) == pytest.approx(LOGITS[f"{head} {HEADS.find(head).version}"], abs=2e-4)
