"""The whole job, on the real backbones, with the smallest Whisper."""

import json

import numpy as np
import pytest
from support import TINY_WHISPER
from typer.testing import CliRunner

import egocache
from egocache.cli import app
from egocache.demo import HEAD, QUICK, SAMPLE, run_demo
from egocache.support.errors import InputError


def test_the_demo_needs_both_modalities_and_learns_nothing_from_shuffled_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("egocache.demo.QUICK", QUICK | TINY_WHISPER)
    report = json.loads(CliRunner().invoke(app, ["demo", "--out", "demo", "--json"], catch_exceptions=False).stdout)
    scores = {name: result["map"] for name, result in report["heads"].items()}
    assert scores["audio and video"] >= 80
    assert scores["audio and video"] > max(scores["audio only"], scores["video only"])

    rng = np.random.default_rng(0)
    for path in sorted((tmp_path / "demo/data").glob("v2/annotations/av_*.json")):
        document = json.loads(path.read_text())
        clips = [clip for video in document["videos"] for clip in video["clips"]]
        segments = [s for clip in clips for s in clip["social_segments_talking"] if s["person"] not in ("0", "-1")]
        for segment, target in zip(segments, rng.permutation([s["target"] for s in segments]), strict=True):
            segment["target"] = target
        path.write_text(json.dumps(document))
    egocache.ingest("demo/data", cache="demo/cache")
    assert 35 < egocache.train_head("egoadapt", settings=HEAD, cache="demo/cache").val.map < 68  # 56 rows are noisy


def test_val_shares_no_sentence_with_train():
    egocache.ingest(SAMPLE)
    spoken = egocache.open().utterances.query("label.notna()")
    train, val = (set(spoken.text[spoken.split == split]) for split in ("train", "val"))
    assert len(val) > 10
    assert not train & val


def test_the_demo_leaves_a_users_files_alone(dataset, tmp_path):
    with pytest.raises(InputError, match="not the demo's"):
        run_demo(tmp_path)
