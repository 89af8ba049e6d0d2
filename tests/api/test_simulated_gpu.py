"""Every stage, head, fine-tuning and detection on a simulated GPU, which runs their CUDA branches on the CPU."""

import json
from itertools import islice
from pathlib import Path

import av
import fabricated
import numpy as np
import pytest
import torch
import transformers
from image_models import save_open_clip, save_timm
from seeded_weights import write_magface, write_sixdrepnet
from simulated_gpu import simulated_gpu
from support import ROOT, TINY_WHISPER, still_boxes, write_tables, write_video
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.heads.head import HEADS
from egocache.pipeline.extraction.graph import STAGES

SAMPLE = sorted((ROOT / "egocache/demo/sample/v2/clips").glob("*.mp4"))[0]
SMALL = {"width": 16, "audio_width": 16, "face_width": 16, "cross_layers": 1}


def test_the_simulation_behaves_as_a_gpu_does():
    with simulated_gpu():
        values = torch.ones(2, 2, device="cuda")
        with torch.autocast("cuda", torch.float16):
            assert ((values @ values).dtype, (values @ values).exp().dtype) == (torch.float16, torch.float32)
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(2, 2)
        with pytest.raises((TypeError, RuntimeError), match="numpy"):
            values.numpy()
        assert (values.is_cuda, values.cpu().numpy().sum()) == (True, 4)


def write_tiny_wavlm(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.WavLMModel(transformers.WavLMConfig(conv_dim=[8] * 7, **sizes)).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def write_tiny_clip(folder):
    save_open_clip(folder, {"layers": 1, "width": 64, "patch_size": 16, "image_size": 32})


def small_models(stages):
    """Settings for these stages, with seeded models written to the current folder."""
    writers = {
        "clip.model": write_tiny_clip,
        "clip-face.model": write_tiny_clip,
        "body.model": save_timm,
        "roberta.model": write_tiny_roberta,
        "wavlm.model": write_tiny_wavlm,
        "sixdrepnet.weights": write_sixdrepnet,
        "magface.weights": write_magface,
    }
    settings = TINY_WHISPER | {"whisper.padding_stride": 50, "whisper-noisy.variants": 1}
    settings |= {"whisper-noisy-eval.snr_db": "0", "whisper-noisy-eval.variants": 1}
    for key, write in writers.items():
        written = write(Path(key))
        settings[key] = str(written if isinstance(written, Path) else key)
    return {key: value for key, value in settings.items() if key.partition(".")[0] in stages}


def made_on(cache, stage):
    (metadata,) = Path(cache, "features", stage).glob("*/*/zarr.json")
    attributes = json.loads(metadata.read_text())["attributes"]
    return attributes["device"], attributes["precision"]


def cut_sample(path, seconds=1.5):
    """The start of the sample, in which one person says one sentence."""
    with av.open(SAMPLE) as file:
        frames = islice(file.decode(video=0), int(30 * seconds))
        pictures = [(index / 30, frame.to_ndarray(format="rgb24")) for index, frame in enumerate(frames)]
    with av.open(SAMPLE) as file:
        sound, rate_hz = np.concatenate([f.to_ndarray()[0] for f in file.decode(audio=0)]), file.streams.audio[0].rate
    return write_video(path, pictures, [(0, sound[: int(rate_hz * seconds)])], rate_hz).absolute()


def test_every_stage_gives_what_it_gives_on_the_cpu(caplog):
    stages = [name for name in STAGES.names() if STAGES.find(name).role != "detection"]
    utterances = [{"clip": "c", "speaker": "a", "start": 0.27, "end": 1.26}]
    boxes = still_boxes("c", 0.3, 0.5, box=(165, 86, 90, 109))
    request = {"stages": stages, "settings": small_models(stages)}
    data = write_tables(Path("data"), [{"clip": "c", "media": SAMPLE}], utterances, boxes)
    with simulated_gpu():
        report = egocache.extract(data, cache="gpu", **request)
    assert report.failures == []
    assert "runs in float32" not in caplog.text
    assert egocache.extract(data, cache="cpu", device="cpu", float32=True, **request).failed == 0
    on_gpu, on_cpu = egocache.open("gpu"), egocache.open("cpu")
    for stage in stages:
        is_reduced = on_gpu.recipe(stage).traits.reduced_precision
        assert made_on("gpu", stage) == ("cuda", "float16" if is_reduced else "float32")
        found, expected = (cache.read(stage, cache.utterances.id[0]) for cache in (on_gpu, on_cpu))
        assert expected.present.any(), stage
        assert found.present.tolist() == expected.present.tolist(), stage
        if expected.values.dtype.kind == "f":
            difference = np.linalg.norm(found.values.astype(float) - expected.values)
            assert difference < 0.05 * np.linalg.norm(expected.values.astype(float)), stage
        else:
            assert found.values.tolist() == expected.values.tolist(), stage


@pytest.mark.parametrize("has_utterances", [False, True])
def test_detection_finds_what_it_finds_on_the_cpu(has_utterances):
    clips = [{"clip": "c", "media": cut_sample(Path("data/c.mp4"))}]
    utterances = [{"clip": "c", "speaker": "a", "start": 0.1, "end": 1.4}]
    data = write_tables(Path("data"), clips, utterances) if has_utterances else Path("data/c.mp4")
    with simulated_gpu():
        assert egocache.extract(data, stages=["landmarks"], cache="gpu").failures == []
    egocache.extract(data, stages=["landmarks"], cache="cpu", device="cpu")
    on_gpu, on_cpu = egocache.open("gpu"), egocache.open("cpu")
    assert made_on("gpu", "faces")[0] == "cuda"
    assert on_gpu.utterances.id.tolist() == on_cpu.utterances.id.tolist() != []
    found, expected = (cache.read("landmarks", cache.utterances.id[0]) for cache in (on_gpu, on_cpu))
    assert expected.present.any()
    np.testing.assert_allclose(found.values, expected.values, atol=1)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return fabricated.build(tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize("head", [name for name in HEADS.names() if name != "random"])
def test_a_head_trains_and_its_run_scores_alike_on_the_cpu(head, features):
    fields = HEADS.find(head).Settings.model_fields
    settings = {key: value for key, value in SMALL.items() if key in fields} | {"epochs": 1, "mixed_precision": True}
    with simulated_gpu() as gpu:
        trained = egocache.train_head(head, out="run", settings=settings, cache=features)
    assert gpu.operations > 100
    assert egocache.evaluate("run", cache=features, device="cpu").map == pytest.approx(trained.val.map, abs=0.5)


def test_fine_tuning(features):
    settings = {"model": str(write_tiny_roberta(Path("start"))), "epochs": 1}
    rows = [
        {"clip": clip, "speaker": "a", "start": start, "end": start + 1, "text": "so", "label": start % 2}
        for clip in "abc"
        for start in range(4)
    ]
    egocache.ingest(write_tables(Path("data"), [{"clip": clip, "split": "train"} for clip in "abc"], rows))
    with simulated_gpu() as gpu:
        egocache.finetune("roberta", "tuned", settings=settings)
    assert gpu.operations > 100
    assert egocache.extract(stages=["roberta"], settings={"roberta.model": "tuned"}, device="cpu").failed == 0
