"""From a request to its work: a head's inputs, weights that cannot be had, and the user's own detectors."""

import logging
import shutil
import sys
from pathlib import Path

import pytest
from seeded_weights import write_sixdrepnet
from support import CHEAP, STAGE_FILES, Dataset, write_random_video, write_tables

import egocache
from egocache.api.features import parse_request
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.planner import Resolution
from egocache.support.errors import InputError

LOUDNESS, COLOUR = STAGE_FILES["loudness"], STAGE_FILES["colour"]
EGOADAPT = {"audio": LOUDNESS, "lips": None, "psa": False}

ONE_FACE = """
import numpy as np
from egocache.cache_schema.entry import Steps
from egocache.pipeline.stage import BOX_COLUMNS, Detection, DetectionStage

class OneFace(DetectionStage):
    detects = "faces"

    class Settings(DetectionStage.Settings):
        side: int = 24

    def columns(self):
        return BOX_COLUMNS

    def detect(self, clip, upstream, on_time):
        boxes = {"values": np.tile([16, 8, self.settings.side, self.settings.side], (20, 1)), "confidence": np.ones(20)}
        return Detection(["ann"], [Steps(np.zeros(20, int), np.arange(20) / 10, np.ones(20, bool), boxes)])
"""

ONE_TURN = """
import numpy as np
from egocache.cache_schema.annotations import Span
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import Detection, DetectionStage

class OneTurn(DetectionStage):
    detects, upstream, tracks, rate_hz = "utterances", ("faces",), "utterance", None

    def columns(self):
        return {"values": Column.of("float32", feature=1)}

    def detect(self, clip, upstream, on_time):
        spans = [Span(person, 500, 1500) for person in upstream["faces"].tracks or ["unseen"]]
        return Detection(spans, [Steps([0], [0.5], [True], {"values": np.ones((1, 1))})])
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    """One clip, on a machine that has no weights."""
    monkeypatch.setenv("EGOCACHE_DOWNLOADS", "none")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "downloads"))
    monkeypatch.delenv("EGOCACHE_WEIGHTS", raising=False)
    dataset = Dataset(tmp_path / "data", clip_count=1)
    egocache.ingest(dataset.folder)
    return dataset


def stages_of(report):
    return {name.partition("@")[0] for name in report.recipes}


def resolved(head, settings):
    request = parse_request(needed_by=head, settings=settings)
    return {recipe.stage: recipe for recipe in Resolution(Store("cache"), request, has_media=True).recipes}


def test_a_stage_without_its_weights_does_not_stop_the_others(data):
    report = egocache.extract(stages=["magface", LOUDNESS])
    assert (report.computed, report.failed, report.failures[0]["stage"]) == (1, 1, "magface")
    assert "EGOCACHE_WEIGHTS" in report.describe()
    with pytest.raises(InputError, match="EGOCACHE_WEIGHTS"):
        egocache.extract(stages=["magface"])


@pytest.mark.parametrize("named", [{"preset": "paper"}, {"pose": "sixdrepnet"}, {"sixdrepnet.margin": 0.1}])
def test_the_papers_preset_and_a_named_input_never_fall_back(data, named):
    report = egocache.extract(needed_by="egoadapt", settings=EGOADAPT | named)
    assert (stages_of(report), [failure["stage"] for failure in report.failures]) == ({"loudness"}, ["sixdrepnet"])


def test_a_default_input_falls_back_until_its_weights_arrive_and_then_stays(data, monkeypatch, caplog):
    def extract():
        return egocache.extract(data.save(), needed_by="egoadapt", settings=EGOADAPT)

    report = extract()
    assert (stages_of(report), report.failed) == ({"loudness", "landmarks", "landmark-pose"}, 0)
    assert "landmark-pose in place of the paper's sixdrepnet" in caplog.text
    assert "EGOCACHE_WEIGHTS" in caplog.text

    monkeypatch.setenv("EGOCACHE_WEIGHTS", str(write_sixdrepnet(Path("weights")).parent))
    with caplog.at_level(logging.INFO, "egocache"):
        assert stages_of(extract()) == {"loudness", "sixdrepnet"}
    assert "Runs trained on landmark-pose keep that" in caplog.text

    monkeypatch.delenv("EGOCACHE_WEIGHTS")
    report = extract()
    assert (stages_of(report), report.computed, report.failed) == ({"loudness", "sixdrepnet"}, 0, 0)
    added = data.add_clip()
    report = extract()
    assert (report.computed, [(f["stage"], f["clip"]) for f in report.failures]) == (1, [("sixdrepnet", added)])


def test_inputs_cover_the_heads_window_and_so_does_a_fallback(data, monkeypatch):
    monkeypatch.undo()  # the fallback's own weights are needed
    monkeypatch.chdir(data.folder.parent)
    for window_s, covered_s in (15, 15), (1, 10):
        recipes = resolved("sicnet", {"visual_context_s": window_s, "text": None})
        assert {name: recipe.context_s for name, recipe in recipes.items()} == {
            "clip-face": covered_s,
            "body": covered_s,
        }


def test_training_noise_is_computed_for_the_train_split_alone(data):
    data.add_clip()
    data.clips[1]["split"] = "val"
    Path("noise.py").write_text(Path(LOUDNESS).read_text() + '    role = "training noise"\n')
    settings = {"audio": LOUDNESS, "noisy_audio": "noise.py", "visual": False}
    assert stages_of(
        egocache.extract(data.save(), needed_by="egoadapt", settings=settings, splits=["val"], cache="val")
    ) == {"loudness"}
    assert egocache.dry_run(data.save(), needed_by="egoadapt", settings=settings).to_compute == 3
    assert egocache.extract(data.folder, needed_by="egoadapt", settings=settings).computed == 3
    assert not any(recipe.problems for recipe in egocache.status().recipes)
    assert egocache.export("all.h5").clips == 2
    assert egocache.verify(recompute=2).recomputed == 3
    data.clips[1]["split"] = "train"
    assert egocache.extract(data.save(), needed_by="egoadapt", settings=settings).computed == 1


def test_another_input_for_training_covers_every_split_as_exports_need(data):
    data.clips[0]["split"] = "val"
    settings = {"audio": LOUDNESS, "noisy_audio": COLOUR, "visual": False}
    assert egocache.extract(data.save(), needed_by="egoadapt", settings=settings).computed == 2
    assert len(egocache.export("all.h5").recipes) == 2


def test_a_fixed_recipe_refuses_other_settings(cache):
    with pytest.raises(InputError, match="cannot change 'colour'"):
        egocache.extract(stages=[egocache.open().recipe("colour").name], settings={"colour.offset": 1})


@pytest.mark.parametrize("name", ["faces", "speakers", "voice"])
def test_a_users_stage_may_have_a_detectors_name(data, name):
    video = write_random_video(Path("plain.mp4"), seed=9)
    shutil.copy(LOUDNESS, f"{name}.py")
    assert egocache.extract(stages=[f"{name}.py"]).computed == 1
    egocache.export("all.h5")
    assert egocache.import_features("all.h5", "copy")
    egocache.extract(video, stages=[LOUDNESS])  # this runs the built-in detectors
    assert egocache.open().read(name, "clip0:a:100-700").values.shape == (30, 2)


@pytest.mark.parametrize("name", ["one_face", "faces"])
def test_a_users_detectors_replace_the_built_in_ones_until_those_are_named(name):
    def found():
        cache = egocache.open()
        sides = {float(side) for side in read_boxes(cache.store, cache.clip("v.mp4").annotations["faces"]).xywh[:, 2]}
        return list(cache.utterances.id), sides

    Path(f"{name}.py").write_text(ONE_FACE)
    Path("one_turn.py").write_text(ONE_TURN)
    video, side = write_random_video(Path("v.mp4"), seed=0), f"{name.replace('_', '-')}.side"
    report = egocache.extract(video, stages=[f"{name}.py", "one_turn.py", COLOUR], settings={side: 20})
    assert (report.computed, report.failed, found()) == (3, 0, (["v.mp4:ann:500-1500"], {20}))
    assert egocache.open().read("colour", "v.mp4:ann:500-1500").present.all()

    assert egocache.extract(stages=[COLOUR]).computed == 0
    egocache.extract(stages=[COLOUR], settings={side: 30})
    assert found()[1] == {30}

    Path(f"{name}.py").write_text(ONE_FACE + "raise SystemExit('this must not run unasked')")
    with pytest.raises(InputError, match="has changed, or is new to you"):
        egocache.extract(stages=[COLOUR])
    egocache.extract(stages=["faces"])
    assert found() == (["v.mp4:unseen:500-1500"], set())
    assert egocache.extract(stages=[LOUDNESS]).computed == 1


def test_a_lasting_detector_does_not_run_an_edited_module_beside_it(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab_side.py").write_text("")
    Path("one_face.py").write_text(f"import lab_side{ONE_FACE}")
    egocache.extract(write_random_video(Path("v.mp4"), seed=0), stages=["one_face.py"])
    del sys.modules["lab_side"]
    Path("lab_side.py").write_text("raise SystemExit('this must not run unasked')")
    with pytest.raises(InputError, match="has changed, or is new to you"):
        egocache.extract(stages=[COLOUR])


def test_given_speakers_are_sought_among_the_faces_of_a_users_detector():
    Path("one_face.py").write_text(ONE_FACE)
    write_random_video(Path("data/v.mp4"), seed=0)
    utterance = {"clip": "c", "speaker": "bo", "start": 0, "end": 1}
    data = write_tables(Path("data"), [{"clip": "c", "media": "v.mp4"}], [utterance])
    report = egocache.extract(data, stages=["one_face.py", *CHEAP[:1]])
    assert (stages_of(report), report.failed) == ({"voice", "one-face", "speaker-faces", "loudness"}, 0)
