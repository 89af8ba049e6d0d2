"""The documented route from an Ego4D download to a submission, on generated files and the real stages."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from ego4d_files import box, clip, media_path, person, talk, track, write_download, write_segment
from PIL import Image
from skimage.data import astronaut
from support import CHEAP_INPUTS, ROOT, cosines, write_video
from transformers import Wav2Vec2FeatureExtractor, WavLMConfig, WavLMModel
from typer.testing import CliRunner

import egocache
from egocache.cache_schema.clip import Media
from egocache.cli import app
from egocache.heads.scoring.robustness import remove_faces
from egocache.pipeline.backbones.sixdrepnet import SixDRepNet
from egocache.pipeline.media.video import pictures_at

DOCS = ROOT / "docs/reproduce.md"
BOX = (170, 55, 110, 135)
SEGMENTS = {"a" * 32: [0, 1, 2], "b" * 32: [3, 11], "c" * 32: []}


def write_ego4d(root):
    """Segment `a` of the test set is the first utterance of clip 0, cut as Ego4D's baseline cuts faces."""
    rng = np.random.default_rng(0)
    faces = person("1", track(box(frame, *BOX) for frame in range(4)))
    talking = [talk("1", 0, 0.1, "0"), talk("1", 0.1, 0.3), talk("-1", 0.3, 0.4), talk("0", 0.4, 0.5)]
    clips = [clip(f"clip{index}", frames=15, persons=[faces], talking=talking) for index in range(3)]
    write_download(root, train=clips[:2], val=clips[2:])
    sounds = rng.integers(-3000, 3000, (3, 8000)) / 32768
    for index, sound in enumerate(sounds):
        pictures = [(frame / 30, np.roll(astronaut(), 2 * frame, axis=1)) for frame in range(15)]
        video = write_video(root / "source.mkv", pictures, [(0, sound)], rate_hz=16000)  # its sound is lossless
        video.rename(media_path(root, f"clip{index}"))
    x, y, width, height = BOX
    pictures = pictures_at(Media(path=str(media_path(root, "clip0"))), range(12))
    crops = [Image.fromarray(p[y : y + height, x : x + width]).resize((224, 224), Image.BILINEAR) for p in pictures]
    for (name, frames), samples in zip(SEGMENTS.items(), (1600, 7000, 900), strict=True):
        write_segment(root, name, sounds[0, :samples], {frame: crops[frame] for frame in frames})
    for frame in range(3):  # without JPEG's loss, so that only the geometry could differ
        crops[frame].save(next(root.glob(f"**/{'a' * 32}/face/{frame}.jpg")), format="PNG")


def small(words):
    """The same command, with stand-ins for what is too large or cannot be had in a test."""
    settings = []
    if words[0] in ("train-head", "sweep"):
        settings = ["epochs=1", "cross_layers=1", "width=8"]
    if words[-1].endswith(("table3.yaml", "table4.yaml")):
        settings += ["audio_width=8", "face_width=8"]
    if "wavlm" in words:
        settings = ["wavlm.model=tiny-wavlm"]
    elif words[0] == "extract" and "run" not in words:
        settings = ["whisper.model=openai/whisper-tiny", "whisper.padding_stride=50"]
    if words[0] == "extract" and "egoadapt" in words:
        settings.append("sixdrepnet.weights=seeded.pth")
    return [*words, *(word for setting in settings for word in ("--set", setting))]


def test_the_documented_commands_reach_a_valid_submission(tmp_path):
    write_ego4d(tmp_path / "ego4d")
    (tmp_path / "examples").symlink_to(DOCS.parents[1] / "examples")
    for index in range(2):
        write_video(tmp_path / f"wham_noise/{index}.wav", [], [(0, np.random.default_rng(index).normal(0, 0.1, 9000))])
    torch.manual_seed(0)
    for layer in (model := SixDRepNet()).modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(model.state_dict(), "seeded.pth")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    WavLMModel(WavLMConfig(**sizes, conv_dim=[8] * 7)).save_pretrained("tiny-wavlm")
    Wav2Vec2FeatureExtractor().save_pretrained("tiny-wavlm")

    lines = re.findall(r"^egocache (.*)$", DOCS.read_text().replace("\\\n", ""), flags=re.MULTILINE)
    outputs = {}
    for words in (shlex.split(line, comments=True) for line in lines):
        result = CliRunner().invoke(app, small(words), catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)
        outputs[words[-1]] = result.output
    assert all(title in outputs["--robustness"] for title in ("SNR (dB)", "faces removed", "People", "clip2"))
    assert "84.83" in Path("runs/sweeps/table6.md").read_text()

    submission = json.loads(Path("submission.json").read_text())
    assert (submission["version"], submission["challenge"]) == ("1.0", "ego4d_talking_to_me")
    rows = [(row["video_id"], row["frame_id"], row["label"]) for row in submission["results"]]
    assert rows == [(name, str(frame), 1) for name, frames in SEGMENTS.items() for frame in frames]
    assert all(0 < row["score"] < 1 for row in submission["results"])

    cache = egocache.open()
    for stage in "whisper", "landmarks", "clip", "sixdrepnet":
        video, crops = cache.read(stage, "clip0:1:0-100"), cache.read(stage, "a" * 32 + ":1:0-100")
        assert video.present.all()
        assert cosines(video.values, crops.values).min() > 0.9999
    video, jpegs = cache.read("clip", "clip0:1:100-300"), cache.read("clip", "b" * 32 + ":1:0-438")
    assert np.flatnonzero(jpegs.present).tolist() == [3, 11]
    assert cosines(video.values[0], jpegs.values[3]) > 0.97


def test_removing_faces_takes_the_same_frames_from_every_role_in_any_batch(learnable):
    data = egocache.open().dataset(["colour", "grey"])
    batch = data.collate(list(data))
    thinned = remove_faces(["colour", "grey"], 0.25, batch)
    assert thinned["colour"].present.equal(thinned["grey"].present)
    assert thinned["grey"].present.sum() / batch["grey"].present.sum() == pytest.approx(0.75, abs=0.05)
    assert not thinned["grey"].values[~thinned["grey"].present].any()
    alone = remove_faces(["grey"], 0.25, data.collate([data[5]]))["grey"].present[0]
    assert alone.equal(thinned["grey"].present[5, : len(alone)])


def test_robustness_agrees_with_the_headline_and_falls_without_faces(learnable):
    settings = {**CHEAP_INPUTS, "audio": None, "width": 16, "cross_layers": 1, "epochs": 5, "learning_rate": 0.01}
    result = egocache.evaluate(egocache.train_head("egoadapt", settings=settings).run, robustness=True)
    curves = result.robustness
    assert curves.faces_removed[0].map == result.map > curves.faces_removed[-1].map + 10
    assert [(point.at, point.utterances) for point in curves.people] == [(0, 2), (1, 22)]
    assert [(point.at, point.utterances) for point in curves.clips] == [("clip7", 12), ("clip8", 12)]
