"""Reduced precision is used only where it agrees with float32, and a GPU that fails stops the work cleanly."""

import json
from pathlib import Path

import numpy as np
import pytest
from simulated_gpu import simulated_gpu
from support import snapshot

import egocache
from egocache.cache_schema.entry import Steps
from egocache.pipeline.extraction.worker import TOLERANCES, difference
from egocache.support.hardware import DeviceError

# A user's stage with one linear layer. `change` is what reduced precision does to its values, call by call.
STAGE = """
import numpy as np

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import {base}, Precision


class Mine({base}):
    class Settings({base}.Settings):
        precision: Precision = "auto"

    def columns(self):
        return {{"values": Column.of("float32", feature=2)}}

    def load(self, runtime):
        import torch

        torch.manual_seed(0)
        self.runtime, self.layer, self.calls = runtime, runtime.prepare(torch.nn.Linear(1, 2)), 0
        with open("loads", "a") as file:
            print(runtime.precision, file=file)

    def values(self, count):
        with self.runtime.inference():
            values = self.layer(self.runtime.upload(np.ones((count, 1), "f4"))).float().cpu().numpy()
        self.calls += 1
        return values if self.runtime.precision == "float32" else {change}

    def encode(self, given, upstream=None):
        if upstream is None:
            return [{{"values": self.values(-(-len(each.waveform) // 320))}} for each in given]
        return {{"values": self.values(len(given))}}

    def compute(self, clip, upstream):
        yield Steps(np.arange(2), np.zeros(2), np.ones(2, bool), {{"values": self.values(2)}})
"""
BASES = ["AudioStage", "FaceStage", "DerivedStage"]
CHANGES = ["values * np.nan", "values * 1.2", "self.layer.weight.cpu().det()"]  # the last raises RuntimeError


@pytest.fixture(autouse=True)
def _no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def extract(dataset, cache, **options):
    """The precisions that the stage was loaded in, and those that its entries record."""
    Path("loads").write_text("")
    assert egocache.extract(dataset.folder, stages=["mine.py"], cache=cache, **options).failures == []
    entries = Path(cache, "features/mine").glob("*/*/zarr.json")
    recorded = sorted(json.loads(path.read_text())["attributes"]["precision"] for path in entries)
    return Path("loads").read_text().split(), recorded


@pytest.mark.parametrize("base", BASES)
def test_agreement_is_checked_once_for_each_kind_of_device(dataset, base, monkeypatch):
    Path("mine.py").write_text(STAGE.format(base=base, change="values"))
    with simulated_gpu(), monkeypatch.context() as patch:
        loads, recorded = extract(dataset, "first")
        assert (loads, {*recorded}) == (["float16", "float32"], {"float16"})
        assert extract(dataset, "second")[0] == ["float16"]
        assert extract(dataset, "exact", float32=True)[0] == ["float32"]
        patch.setattr("torch.cuda.get_device_name", lambda _: "Another GPU")
        assert extract(dataset, "third")[0] == ["float16", "float32"]


@pytest.mark.parametrize(
    ("base", "change"),
    [*zip(BASES, CHANGES, strict=True), *zip(BASES, CHANGES[1:] + CHANGES[:1], strict=True)],
)
def test_a_stage_that_disagrees_or_fails_runs_in_float32(dataset, base, change, caplog):
    Path("mine.py").write_text(STAGE.format(base=base, change=change))
    with simulated_gpu():
        assert {*extract(dataset, "first")[1]} == {"float32"}
        assert "in float16 on Simulated GPU, so it runs in float32" in caplog.text
        assert extract(dataset, "second")[0] == ["float32"]
        extract(dataset, "exact", float32=True)
    assert snapshot("first", ["mine"]) == snapshot("exact", ["mine"])


def test_an_overflow_in_a_later_clip_is_redone_in_float32(dataset):
    Path("mine.py").write_text(STAGE.format(base="FaceStage", change="values * (np.inf if self.calls > 1 else 1)"))
    with simulated_gpu():
        assert extract(dataset, "cache")[1] == ["float16", "float32", "float32"]


def test_what_counts_as_a_difference():
    def of(values, **others):
        return {"values": np.array(values), **others}

    assert difference(of([[3.0, 4.5]]), of([[3.0, 4.0]])) == pytest.approx(0.1)
    assert difference(of([np.nan, 1], present=[False, True]), of([5, 1], present=[False, True])) == 0
    assert difference(of([1, 1], present=[False, True]), of([1, 1])) == np.inf
    for silent in of([0.0]), of([np.nan]), of([""]), [], Steps(*[np.zeros(1, bool)] * 3, of([1.0])):
        assert difference(silent, silent) is None
    words = "we should meet again on the first day of next week"
    assert difference([of([words.replace("first", "last")])], [of([words])]) < TOLERANCES["float16"]
    assert difference([of(["!!!"])], [of([words])]) > TOLERANCES["int8"]


def test_a_lasting_cuda_error_stops_the_run_and_blames_no_clip(dataset, monkeypatch):
    Path("mine.py").write_text(STAGE.format(base="FaceStage", change="values"))
    with simulated_gpu() as gpu, monkeypatch.context() as patch:
        fault = "CUDA error: unspecified launch failure"
        patch.setattr("egocache.cache_schema.store.Store.clear_failure", lambda *_: setattr(gpu, "fault", fault))
        with pytest.raises(DeviceError, match="stopped working: CUDA error: unspecified launch failure"):
            extract(dataset, "cache")
    assert not Path("cache/failures").exists()
    report = egocache.extract(stages=["mine.py"], device="cpu")
    assert (report.reused, report.computed) == (1, 2)
