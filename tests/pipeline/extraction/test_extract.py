import itertools
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from support import CHEAP, STAGE_FILES, TINY_WHISPER, Dataset, run_json, snapshot, stage_options, write_random_video

import egocache
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.detection import face_finder
from egocache.pipeline.extraction import runner
from egocache.support.errors import InputError, NotExtractedError


def entries(cache):
    return {(path.parts[-3], path.name) for path in Path(cache).glob("features/*/*/*") if path.is_dir()}


def test_a_second_run_computes_nothing_and_loads_no_model(dataset):
    request = {"stages": ["whisper", "landmark-pose"], "settings": TINY_WHISPER}
    assert egocache.extract(dataset.folder, **request).computed == 9
    code = f"import egocache, sys; r = egocache.extract(**{request}); print(r.reused, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["9", "False"]


def test_each_stream_is_decoded_once_for_all_stages(dataset, monkeypatch):
    egocache.ingest(dataset.folder)
    monkeypatch.setattr(face_finder, "check_face_boxes", lambda *_: [])  # it samples a few pictures
    opened, real_open = [], av.open
    monkeypatch.setattr(av, "open", lambda path, **options: opened.append(path.name) or real_open(path, **options))
    egocache.extract(stages=[*CHEAP, "landmark-pose"])
    assert opened == [f"{clip}.mp4" for clip in range(3) for _ in ("sound", "picture")]


def test_a_cached_upstream_gives_what_a_fresh_one_does(cache, dataset):
    egocache.extract(dataset.folder, stages=CHEAP[:2], cache="stepwise")
    assert egocache.extract(stages=CHEAP, cache="stepwise").computed == 3
    assert snapshot("stepwise") == snapshot(cache)


def test_for_a_head_extracts_its_inputs_only(dataset):
    report = egocache.extract(dataset.folder, needed_by="egoadapt", settings={"visual": "false", **TINY_WHISPER})
    assert {recipe.partition("@")[0] for recipe in report.recipes} == {"whisper", "whisper-noisy"}


def test_forcing_float32_is_another_recipe(dataset):
    egocache.ingest(Dataset(dataset.folder, clip_count=1).folder)
    reports = [egocache.extract(stages=["whisper"], settings=TINY_WHISPER, float32=forced) for forced in (False, True)]
    assert [report.computed for report in reports] == [1, 1]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"stages": ["wisper"]}, "Did you mean 'whisper'"),
        ({"stages": ["clip"], "settings": {"clip.margn": 1}}, "Did you mean 'margin'"),
        ({"stages": ["clip"], "settings": {"clip.margin": "wide"}}, "margin=wide"),
        ({"stages": ["clip"], "settings": {"margin": 1}}, "name the stage too"),
        ({"stages": ["clip"], "settings": {"whisper.model": "x"}}, "not a stage of this run"),
        ({"stages": ["sixdrepnet"], "settings": {"sixdrepnet.weights": "gone.pth"}}, "gone.pth.*landmark-pose"),
        ({"stages": CHEAP, "device": "tpu"}, "choose auto"),
        ({}, "Say what to extract"),
    ],
)
def test_mistakes_are_named(dataset, request_, message):
    with pytest.raises(InputError, match=message):
        egocache.extract(dataset.folder, **request_)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("Not found\n"), "is not a video"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_a_bad_clip_fails_alone_and_is_retried(dataset, spoil, cause):
    spoil(dataset.folder / "1.mp4")
    report = egocache.extract(dataset.folder, stages=CHEAP)
    assert (report.computed, report.failed) == (6, 3)
    assert all(f["clip"] == "clip1" and "1.mp4" in f["cause"] and cause in f["cause"] for f in report.failures)
    assert [(p.clip, p.condition) for p in egocache.status().recipes[0].problems] == [("clip1", "failed")]
    with pytest.raises(NotExtractedError, match=cause):
        egocache.open().dataset(["colour"])
    write_random_video(dataset.folder / "1.mp4", seed=1)
    assert egocache.extract(stages=CHEAP).computed == 3


def test_a_failed_clip_gives_exit_status_1(dataset):
    (dataset.folder / "1.mp4").write_bytes(b"")
    report = run_json("extract", dataset.folder, *stage_options(), status=1)
    assert (report["computed"], report["reused"], report["failed"]) == (6, 0, 3)


@pytest.mark.parametrize("suffix", [".mkv", ".ts", ".mp4"])
def test_a_video_cut_short_never_gives_silent_zeros(dataset, suffix):
    whole = write_random_video(dataset.folder / "whole.mp4", seed=5)
    cut = dataset.folder / f"cut{suffix}"
    with av.open(whole) as source, av.open(cut, "w", options={"movflags": "faststart"}) as target:
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.dts is not None:
                packet.stream = streams[packet.stream.index]
                target.mux(packet)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 5])
    dataset.clips[0]["media"] = cut.name
    report = egocache.extract(dataset.save(), stages=CHEAP)
    for stage in "loudness", "colour":
        if not any(failure["stage"] == stage and cut.name in failure["cause"] for failure in report.failures):
            features = egocache.open().read(stage, "clip0:a:900-1800")
            assert features.values[features.present].all()
            assert not features.present[-20:].any()
            assert any(cut.name in warning for warning in report.warnings)


@pytest.mark.filterwarnings("ignore:overflow")
def test_values_that_are_not_finite_are_never_stored(dataset):
    report = egocache.extract(dataset.folder, stages=[STAGE_FILES["colour"]], settings={"colour.offset": 1e6})
    assert report.failed == 3
    assert "not finite" in report.failures[0]["cause"]


def test_editing_a_stages_file_recomputes_it(dataset, tmp_path):
    stage = shutil.copy(STAGE_FILES["loudness"], tmp_path)
    egocache.extract(dataset.folder, stages=[stage])
    Path(stage).write_text(Path(stage).read_text().replace("level.max", "level.min"))
    assert egocache.extract(stages=[stage]).computed == 3


def test_running_out_of_gpu_memory_halves_the_batch():
    done = []

    def encode(batch):
        if batch.stop - batch.start > 5:
            raise torch.OutOfMemoryError
        done.extend(range(30)[batch])

    runtime = Runtime(torch.device("cpu"), torch.float32, batch_size=16)
    runtime.in_batches(30, encode)
    assert done == list(range(30))
    assert runtime.batch_size == 4


def test_dry_run_predicts_the_work_and_changes_nothing(dataset, tmp_path):
    estimate = egocache.dry_run(dataset.folder, stages=["whisper", *CHEAP], settings=TINY_WHISPER)
    assert not (tmp_path / "cache").exists()
    report = egocache.extract(dataset.folder, stages=["whisper", *CHEAP], settings=TINY_WHISPER)
    assert (estimate.to_compute, estimate.reused) == (report.computed, 0)
    assert estimate.size_bytes == pytest.approx(sum(r.size_bytes for r in egocache.status().recipes), rel=0.15)
    assert all(stage.seconds > 0 for stage in estimate.stages)
    assert egocache.dry_run(stages=CHEAP).to_compute == 0


def test_dry_run_counts_a_slow_first_call_once(dataset, monkeypatch):
    costs_s, run_job = itertools.chain([1000], itertools.repeat(1)), runner.run_job
    monkeypatch.setattr(
        runner, "run_job", lambda *call: [replace(each, seconds=next(costs_s)) for each in run_job(*call)]
    )
    estimate = egocache.dry_run(dataset.folder, stages=[STAGE_FILES["loudness"]])
    assert estimate.stages[0].seconds == pytest.approx(3)  # one call for each clip
    assert 1003 <= estimate.seconds < 1100


def test_a_disk_that_is_too_small_is_announced(dataset, monkeypatch, caplog):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    egocache.extract(dataset.folder, stages=CHEAP)
    assert "the disk has 1.0 kB free" in caplog.text


class Project:
    """A dataset and its cache. Each edit returns the (stage, clip) entries that it must recompute."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.dataset, self.cache, self.weights = Dataset(folder / "data"), folder / "cache", folder / "weights"
        self.weights.write_text("1")

    def extract(self, cache):
        settings = {"colour.weights": str(self.weights)}
        return egocache.extract(self.dataset.save(), stages=CHEAP, settings=settings, cache=cache)

    def _any(self, rows):
        return rows[self.rng.integers(len(rows))]

    def _new_path(self):
        return self.folder / str(self.rng.integers(2**60))

    def flip_label(self):
        row = self._any([row for row in self.dataset.utterances if row["label"] != ""])
        row["label"] = 1 - row["label"]
        return set()

    def change_split(self):
        self._any(self.dataset.clips)["split"] = "val"
        return set()

    def shuffle_tables(self):
        self.rng.shuffle(self.dataset.utterances)
        self.rng.shuffle(self.dataset.boxes)
        return set()

    def move_dataset(self):
        self.dataset.folder = self.dataset.folder.rename(self._new_path())
        return set()

    def move_cache(self):
        self.cache = self.cache.rename(self._new_path())
        return set()

    def move_weights(self):
        self.weights = self.weights.rename(self._new_path())
        return set()

    def touch_video(self):
        (self.dataset.folder / self._any(self.dataset.clips)["media"]).touch()
        return set()

    def add_clip(self):
        name = self.dataset.add_clip()
        return {(stage, name) for stage in ("loudness", "colour", "grey")}

    def replace_video(self):
        clip = self._any(self.dataset.clips)
        write_random_video(self.dataset.folder / clip["media"], seed=self.rng.integers(100, 2**60))
        return {(stage, clip["clip"]) for stage in ("loudness", "colour", "grey")}

    def move_box(self):
        box = self._any(self.dataset.boxes)
        box["x"] += 1
        return {(stage, box["clip"]) for stage in ("colour", "grey")}

    def change_weights(self):
        self.weights.write_text(str(self.rng.random()))
        return {(stage, clip["clip"]) for stage in ("colour", "grey") for clip in self.dataset.clips}


EDITS = [
    *("flip_label", "change_split", "shuffle_tables", "move_dataset", "move_cache", "move_weights", "touch_video"),
    *("add_clip", "replace_video", "move_box", "change_weights"),
]


@pytest.mark.parametrize("seed", range(4))
def test_each_change_recomputes_exactly_what_it_must(tmp_path, seed):
    """Seed 0 makes every edit alone; the others make random ones, several at a time."""
    rng = np.random.default_rng(seed)
    project = Project(tmp_path, rng)
    project.extract(project.cache)
    for edits in [[edit] for edit in EDITS] if seed == 0 else rng.choice(EDITS, (5, 3)):
        before = entries(project.cache)
        expected = set().union(*(getattr(project, edit)() for edit in edits))
        report = project.extract(project.cache)
        cache = egocache.open(project.cache)
        wanted = {(stage, cache.recipe(stage).entry_key(cache.clip(clip).facets)) for stage, clip in expected}
        assert (report.computed, entries(project.cache) - before) == (len(expected), wanted), edits
    project.extract(tmp_path / "afresh")
    assert snapshot(project.cache) == snapshot(tmp_path / "afresh")


def test_two_recipes_of_a_stage_in_one_pass_feed_their_own_dependants(cache, dataset):
    plain = egocache.open().recipe("grey").name
    egocache.extract(stages=CHEAP, settings={"colour.offset": 8})
    shifted, added = egocache.open().recipe("grey").name, dataset.add_clip()
    egocache.extract(dataset.save(), stages=[egocache.open().recipe("colour").name, plain, shifted])
    before, after = (egocache.open().read(name, f"{added}:a:100-700").values for name in (plain, shifted))
    np.testing.assert_allclose(after - before, 8, atol=0.2)


def test_one_stages_fault_spares_the_others_in_its_pass(dataset, tmp_path):
    (faulty := tmp_path / "faulty.py").write_text(Path(STAGE_FILES["loudness"]).read_text().replace("abs(", "absent("))
    report = egocache.extract(dataset.folder, stages=[str(faulty), STAGE_FILES["loudness"]])
    assert (report.computed, {failure["stage"] for failure in report.failures}) == (3, {"faulty"})


def test_a_recipe_that_fails_everywhere_does_not_hide_the_one_in_use(cache):
    before = snapshot(cache)
    assert egocache.extract(stages=CHEAP, settings={"colour.offset": 1e9}).failed == 6
    assert snapshot(cache) == before


def test_a_recipe_follows_its_moved_weights(dataset, tmp_path):
    (weights := tmp_path / "gain.txt").write_text("0.5")
    egocache.extract(dataset.folder, stages=CHEAP, settings={"colour.weights": str(weights)})
    moved = weights.rename("moved.txt")
    dataset.add_clip()
    pinned = [egocache.open().recipe("grey").name]
    assert egocache.extract(dataset.save(), stages=pinned, settings={"colour.weights": str(moved)}).computed == 2


def test_boxes_that_match_no_speaker_are_pointed_out(dataset):
    for box in dataset.boxes:
        box["person"] = "other"
    assert "same ids" in egocache.extract(dataset.save(), stages=CHEAP).warnings[0]
