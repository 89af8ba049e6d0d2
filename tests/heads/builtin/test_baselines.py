"""The papers' baselines, on synthetic features. tests/api/test_contracts.py has what all heads share."""

import fabricated
import numpy as np
import pandas as pd
import pytest
import torch

import egocache
from egocache.cache_schema.dataset import select
from egocache.heads.builtin.quavf import Quavf, QuavfSettings, window_quality
from egocache.heads.builtin.random import Random
from egocache.heads.head import dataset_for

NARROW_QUAVF = {"audio_width": 16, "face_width": 16}


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    stages = ["whisper", "clip", "clip-face", "landmarks"]
    return fabricated.build(tmp_path_factory.mktemp("baselines"), stages=stages)


@pytest.mark.parametrize(
    ("head", "settings"), [("bilstm", {"width": 8}), ("talknet", {"width": 16}), ("quavf", NARROW_QUAVF)]
)
def test_it_learns(head, settings, features):
    trained = egocache.train_head(
        head, settings=settings | {"epochs": 4, "learning_rate": 0.01, "batch_size": 6}, cache=features
    )
    assert trained.val.map == 100


def test_random_depends_on_the_seed_alone(features):
    def scores(out, seed):
        egocache.train_head("random", out=out, seed=seed, cache=features)
        egocache.evaluate(out, predictions=f"{out}.csv", cache=features)
        return pd.read_csv(f"{out}.csv").score.tolist()

    assert scores("first", 0) == scores("again", 0) != scores("other", 1)


def test_random_is_uniform(features):
    data = egocache.open(features).dataset([])
    batch = data.collate([data[0]])
    batch.ids[:] = map(str, range(4000))
    torch.manual_seed(0)
    scores = Random(Random.Settings(), {})(batch).sigmoid()
    np.testing.assert_allclose(np.quantile(scores, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.03)


@pytest.fixture
def quavf(features):
    cache, settings = egocache.open(features), QuavfSettings(**NARROW_QUAVF)
    recipes = {role: cache.recipe(stage) for role, stage in settings.inputs().items()}
    data = dataset_for(settings, cache, recipes, select(cache, "val", labelled=True, unknown_speakers=False))
    torch.manual_seed(0)
    return Quavf(settings, dict.fromkeys(recipes, 12)).eval(), data.collate([data[row] for row in range(len(data))])


def test_quavf_mixes_probabilities_by_the_mean_confidence_of_15_slots(quavf):
    head, batch = quavf
    confidence = batch["quality"].extras["confidence"] * batch["face"].present
    quality = torch.zeros(batch.frames.shape)
    for row, frame in batch.frames.nonzero().tolist():
        slots = [slot for slot in range(frame - 105, frame + 106, 15) if 0 <= slot < batch.frames[row].sum()]
        quality[row, frame] = confidence[row, slots].sum() / 15
    assert quality.max() > 0.3
    torch.testing.assert_close(window_quality(batch) * batch.frames, quality)
    seen, heard = head.face(batch["face"], quality, batch.frames).sigmoid(), head.audio(batch["audio"]).sigmoid()
    mixed = quality * seen + (1 - quality) * heard
    torch.testing.assert_close(head(batch).sigmoid()[batch.frames], mixed[batch.frames])


def test_quavf_trains_its_branches_apart_and_skips_poor_faces(quavf):
    head, batch = quavf

    def gradients(batch):
        loss = head.loss(batch)
        return torch.autograd.grad(loss, [head.audio.classifier[1].weight, head.face.classifier.weight])

    audio, face = gradients(batch)
    batch["quality"].extras["confidence"].mul_(0.2)
    audio_again, poor_face = gradients(batch)
    assert torch.equal(audio, audio_again)
    assert face.any()
    assert not poor_face.any()
