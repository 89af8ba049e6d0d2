import math

import numpy as np
import pytest
import torch

from egocache.cache_schema.annotations import Span
from egocache.cache_schema.dataset import Example, Item, collate
from egocache.cache_schema.views import Features
from egocache.heads.builtin.egoadapt import EgoAdapt, consistency
from egocache.heads.head import per_utterance
from egocache.heads.layers import Attention, attend, focal_loss, hold_on_frames, pool_on_frames
from egocache.pipeline.backbones.rotations import rotation_from_6d
from egocache.support.errors import InputError

WIDTHS = {"audio": 6, "lips": 5, "pose": 3}


def item(start_ms, end_ms, face_share=0.7, has_sound=True, lip_stride=1):
    rng = np.random.default_rng(end_ms)
    example = Example("c", Span("a", start_ms, end_ms), 1)
    frame_times = np.array(example.frames) / 30
    audio_times = start_ms / 1000 + np.arange(math.ceil((end_ms - start_ms) / 20)) / 50

    def features(role, times, share):
        present = rng.random(len(times)) < share
        return Features(rng.normal(size=(len(times), WIDTHS[role])).astype("f2") * present[:, None], times, present, {})

    return Item(
        example,
        {
            "audio": features("audio", audio_times, has_sound),
            "lips": features("lips", frame_times[::lip_stride], face_share),
            "pose": features("pose", frame_times, face_share),
        },
    )


def head(**values):
    torch.manual_seed(0)
    settings = EgoAdapt.Settings.parse({"width": 16, "cross_layers": 2, **values}, "egoadapt")
    return EgoAdapt(settings, {role: WIDTHS[role] for role in settings.inputs() if role in WIDTHS}).eval()


VARIANTS = [{}, {"vmma": "fine"}, {"vmma": "none"}, {"visual": False}, {"audio": None}, {"pose": None}, {"lips": None}]


@pytest.mark.parametrize("values", VARIANTS, ids=str)
def test_a_score_is_finite_and_independent_of_its_batch(values):
    items = [
        item(1010, 2400),
        item(5, 6),
        item(333, 2000, lip_stride=4),
        item(0, 1500, face_share=0),
        item(0, 1600, has_sound=False),
        item(0, 1700, face_share=0, has_sound=False),
        item(20, 30_010),  # 901 frames, and only 1500 audio steps
        item(0, 30_500),
    ]
    model = head(**values)
    with torch.no_grad():
        together = per_utterance(model(batch := collate(items)), batch)
        alone = torch.cat([per_utterance(model(batch := collate([each])), batch) for each in items])
    assert together.isfinite().all()
    assert together.std() > 0.01
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("values", VARIANTS, ids=str)
def test_every_parameter_gets_a_gradient(values):
    model = head(**values).train()
    model.loss(collate([item(0, 1000), item(0, 500, face_share=0)])).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.abs().max() > 1e-9] == []


def test_windows_of_a_long_utterance_are_scored_apart():
    long, model = item(0, 31_000), head()
    first = {role: 1500 if role == "audio" else 900 for role in WIDTHS}
    tail = {
        role: Features(*(part[first[role] :] for part in (f.values, f.times, f.present)), {})
        for role, f in long.features.items()
    }
    with torch.no_grad():
        expected = model(collate([Item(Example("c", Span("a", 30_000, 31_000), 1), tail)]))
        torch.testing.assert_close(model(collate([long]))[:, 900:], expected, atol=1e-5, rtol=0)


def test_audio_is_pooled_onto_frames_by_time():
    audio = collate([item(1020, 1120)])["audio"]  # steps at 1.02 to 1.10 s; frames at 1.000, 1.033, 1.067 and 1.100 s
    values = torch.tensor([[[1.0], [2], [4], [8], [16]]])
    assert pool_on_frames(values, audio.frame, audio.valid, 4).flatten().tolist() == [1, 3, 8, 16]


def test_sampled_faces_are_held_until_the_next():
    lips = collate([item(0, 200, lip_stride=4, face_share=1)])["lips"]
    torch.testing.assert_close(hold_on_frames(lips, 6).values[0], lips.values[0, [0, 0, 0, 0, 1, 1]])


def test_vmma_prompts_follow_equations_14_and_15():
    has_face = torch.tensor([[1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0]], dtype=torch.bool)
    frames = torch.arange(6) < torch.tensor([[4], [6], [5]])  # missing: 0, 1/6, and exactly the threshold of 1/5
    first_half, second_half = [1] * 8 + [0] * 8, [0] * 8 + [1] * 8
    assert head().prompt(has_face, frames)[:, 2].tolist() == [first_half, first_half, second_half]
    assert head(vmma="fine").prompt(has_face, frames)[1].tolist() == [[0] * 16, [1] * 16, *[[0] * 16] * 4]


def test_attention_follows_equation_17():
    torch.manual_seed(0)
    layer, queries, context = Attention(4, heads=1), torch.randn(1, 2, 4), torch.randn(1, 3, 4)
    q, (k, v) = layer.query(layer.norm(queries))[0], layer.key_value(context)[0, :2].chunk(2, dim=1)
    expected = queries[0] + layer.output((q @ k.T / 2).softmax(dim=1) @ v)
    torch.testing.assert_close(layer(queries, context, torch.tensor([[True, True, False]]))[0], expected)


@pytest.mark.parametrize("steps", [20, 800], ids=["in products", "too long for them"])
def test_attention_and_its_gradients_hold_in_bfloat16(steps):
    torch.manual_seed(0)
    parts = torch.randn(3, 3, 4, steps, 16, requires_grad=True)
    valid = torch.arange(steps) < torch.tensor([[steps], [7], [0]])
    expected = attend(*parts, valid)
    with torch.autocast("cpu", torch.bfloat16):
        found = attend(*parts.bfloat16(), valid).float()
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    (ours,), (exact,) = (torch.autograd.grad(each.square().sum(), parts) for each in (found, expected))
    assert (ours - exact).norm() < 0.02 * exact.norm()
    assert not ours[1:, 1, :, 7:].any()


def test_focal_loss():
    logits, labels = torch.tensor([math.log(4)] * 2), torch.tensor([1.0, 0])  # a probability of 0.8
    expected = [-0.25 * 0.2**2 * math.log(0.8), -0.75 * 0.8**2 * math.log(0.2)]
    assert focal_loss(logits, labels, 0.25, 2).tolist() == pytest.approx(expected, rel=1e-5)


def with_noise(items, offsets):
    """Variant v of the noisy audio is the clean audio plus `offsets[v]`."""
    for each in items:
        audio = each.features["audio"]
        variants = np.stack([audio.values + offset for offset in offsets], axis=1)
        each.features["noisy_audio"] = Features(variants, audio.times, audio.present, {})
    return collate(items)


def test_equation_5():
    rotation = rotation_from_6d(np.array([[0.0, 3, 4, 2, 5, 0]]))[0]
    # b1 = (0, 0.6, 0.8); a2 less its 3 along b1 is (2, 3.2, -2.4), of squared length 20.
    b2 = np.array([2, 3.2, -2.4]) / math.sqrt(20)
    np.testing.assert_allclose(rotation.T, [[0, 0.6, 0.8], b2, np.array([-4, 1.6, -1.2]) / math.sqrt(20)], atol=1e-12)


def test_equation_13_cannot_be_met_by_shrinking():
    noisy, clean = torch.tensor([[1.0, -1, 1, -1]]), torch.tensor([[1.0, -1, -1, 1]])
    assert consistency(noisy, clean).item() == pytest.approx((0 + 0 + 4 + 4) / 4, rel=1e-4)
    assert consistency(noisy / 10 + 5, clean / 10 + 5).item() == pytest.approx(2, rel=0.01)


def test_equation_18_sums_the_three_cross_attentions():
    model, batch, inputs = head(cross_layers=1, vmma="none"), collate([item(0, 400)]), []
    model.fusion.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    model(batch)
    pose, lips, audio = (model.encode(role, batch) for role in ("pose", "lips", "audio"))
    (head_lip,), (lip_audio,), (audio_head,) = model.cross
    parts = (
        head_lip(pose, lips, batch.frames),
        lip_audio(lips, audio, batch.frames),
        audio_head(audio, pose, batch.frames),
    )
    torch.testing.assert_close(inputs[0], sum(parts))


def test_psa_gives_half_the_utterances_a_random_variant():
    batch = with_noise([item(0, 20 + index % 2) for index in range(600)], offsets=[1, 2])
    heard, is_noisy = head().add_noise(batch)
    offsets = (heard["audio"].values - batch["audio"].values)[:, 0, 0].round()
    assert is_noisy.tolist() == (offsets > 0).tolist()
    assert offsets.long().bincount().tolist() == pytest.approx([300, 150, 150], abs=35)


def test_psa_adds_equation_13_and_trains_the_audio_module_alone():
    batch = with_noise([item(0, 1000)], offsets=[1])
    plain, weighted = (head(psa_probability=1, psa_weight=weight) for weight in (0, 3))
    losses = [model.loss(batch) for model in (plain, weighted)]
    distance = consistency(plain.encode("audio", plain.add_noise(batch)[0]), plain.encode("audio", batch)).mean()
    assert distance > 0.05
    torch.testing.assert_close(losses[1] - losses[0], 3 * distance)
    sum(losses).backward()
    pairs = zip(plain.named_parameters(), weighted.parameters(), strict=True)
    moved = {name.split(".")[1] for (name, a), b in pairs if not torch.allclose(a.grad, b.grad, atol=1e-6)}
    assert moved == {"audio"}


def test_switches_and_the_paper_preset():
    def parse(**values):
        return EgoAdapt.Settings.parse(values, "egoadapt")

    assert list(parse().inputs()) == ["audio", "noisy_audio", "lips", "pose"]
    assert list(parse(vstr=False, psa=False).inputs()) == ["audio", "lips"]
    assert list(parse(audio="none").inputs()) == ["lips", "pose"]
    paper = parse(preset="paper", epochs=3)
    assert (paper.batch_size, paper.learning_rate, paper.epochs) == (1, 1e-5, 3)
    with pytest.raises(InputError, match="Did you mean 'paper'"):
        parse(preset="papre")
