import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.data import astronaut
from support import one_clip, write_tables, write_video

import egocache
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.pipeline.backbones.image_model import ImageModel
from egocache.pipeline.builtin.landmark_pose import _FACE_MM, fit_rotation
from egocache.pipeline.faces import crop_all
from egocache.pipeline.media.video import quickest_frames
from egocache.reporting import browser, clips
from egocache.reporting.charts import Axis, calibration, precision_recall
from egocache.reporting.clips import axis_tips
from egocache.support.errors import InputError


def report(faces=True, cache="cache"):
    return egocache.report(faces=faces, cache=cache)


def clips_in_page():
    return json.loads(re.search(r'id="data">(.*?)</script>', Path("report.html").read_text())[1])["clips"]


def decoded(data_url):
    return Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB")


def test_missing_faces_are_counted_and_pictures_can_be_left_out(cache):
    assert report().pictures == 6
    assert not report(faces=False).pictures
    text = Path("report.html").read_text()
    assert "data:image" not in text
    # Speaker a talks in frames 3 to 20 and 27 to 53, and has boxes up to frame 38.
    assert '<dd id="missing">33%<' in text
    assert [row[5] for row in clips_in_page()[0]["rows"]] == [100, None, 44]


def test_a_cache_without_its_videos_or_without_any_gets_a_report(cache, dataset, tmp_path):
    shutil.rmtree(dataset.folder)
    result = report(cache=shutil.copytree(cache, tmp_path / "copy"))
    assert (result.clips, result.pictures) == (3, 0)
    assert "no pictures of clip clip0, clip1, clip2" in result.describe()

    spoken = [{"clip": "c", "speaker": "a", "start": 0, "end": 1, "text": "hello"}]
    egocache.ingest(write_tables(tmp_path / "text", [{"clip": "c"}], spoken), cache="text-cache")
    assert not report(cache="text-cache").remarks
    assert clips_in_page()[0]["rows"] == [["a", 0, 1000, None, "hello", None]]


@pytest.mark.parametrize("box_only", [False, True])
def test_the_lips_shown_are_those_that_the_encoder_was_given(tmp_path, monkeypatch, box_only):
    given_crops = []

    class Encoder:
        def crop(self, faces, squares):
            return crop_all(faces, squares, 144, Image.Resampling.BICUBIC)

        def __call__(self, crops):
            given_crops.extend(crops)
            return np.zeros((len(crops), 512))

    monkeypatch.setattr(ImageModel, "load", lambda *_: Encoder())
    pictures = [(frame / 30, np.roll(astronaut()[:256], frame, axis=1) // (1 + frame % 3)) for frame in range(7)]
    data = one_clip(tmp_path / "data", write_video(tmp_path / "v.mkv", pictures), 0, 0.2, (178, 68, 94, 110))
    egocache.ingest(data)
    store = egocache.open().store
    with store.workspace() as workspace, store.changing_state() as state:
        catalog = egocache.open().catalog
        clip = catalog.clips["c"]
        catalog.clips["c"] = replace(clip, media=replace(clip.media, box_only=box_only))
        state.catalog = catalog.write(store, workspace)
    egocache.extract(stages=["clip", "landmark-pose"], settings={"clip.frame_stride": 4, "clip.margin": 0.5})
    report()

    (sample,) = clips_in_page()[0]["samples"]
    assert (sample["time_s"], sample["remark"]) == (4 / 30, "")
    differences = [np.abs(np.asarray(decoded(sample["lips"]), float) - crop).mean() for crop in given_crops]
    assert differences[1] < 3 < differences[0]


def test_a_large_cache_is_sampled_and_its_totals_are_not(cache, monkeypatch):
    monkeypatch.setattr(browser, "MOST_UTTERANCES", 7)
    monkeypatch.setattr(browser, "MOST_SAMPLES", 1)
    result = report()
    assert (result.clips, result.pictures) == (2, 1)
    assert "2 of the 3 clips have a timeline" in result.describe()
    assert "<dt>Utterances</dt><dd>9<" in Path("report.html").read_text()


def test_pictures_stay_near_keyframes_when_there_are_too_many_to_decode(cache, monkeypatch):
    """Keyframes are half a second apart, and each utterance has one."""
    report()
    unhurried = [sample["time_s"] for sample in clips_in_page()[0]["samples"]]
    monkeypatch.setattr(browser, "MOST_SAMPLES_FROM_ANY_FRAME", 0)
    assert report().pictures == 6
    hurried = [round(30 * sample["time_s"]) for sample in clips_in_page()[0]["samples"]]
    keyframes = quickest_frames(egocache.open().clip("clip0").media)
    assert all(any(0 <= frame - keyframe <= 3 for keyframe in keyframes) for frame in hurried)
    assert hurried != [round(30 * time_s) for time_s in unhurried]


def test_a_clip_with_no_keyframe_in_an_utterance_is_decoded_further_and_never_shown_in_a_pause(cache, monkeypatch):
    monkeypatch.setattr(browser, "MOST_SAMPLES_FROM_ANY_FRAME", 0)
    monkeypatch.setattr(clips, "quickest_frames", lambda _: [22])  # speaker a is in view then, and silent
    assert report().pictures == 3
    for clip in clips_in_page():
        (sample,) = clip["samples"]
        _, start_ms, end_ms, *_ = clip["rows"][sample["row"]]
        assert start_ms <= 1000 * sample["time_s"] < end_ms


def test_the_mistakes_of_a_run_that_sees_no_faces_are_drawn_with_the_current_recipes(learnable, monkeypatch):
    stages = []
    monkeypatch.setattr(browser, "take_samples", lambda _, recipes, *rest: stages.append(len(recipes)) or {})
    egocache.report(egocache.train_head("random").run)
    assert len(stages) > len(egocache.open().catalog.clips)
    assert set(stages) == {len(egocache.open().stages)}


def test_a_users_file_is_not_replaced(cache):
    Path("report.html").write_text("<p>my paper")
    with pytest.raises(InputError, match=r"report\.html exists"):
        report()
    assert Path("report.html").read_text() == "<p>my paper"


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=2).filter(lambda r: len({a for a, _ in r}) == 2))
def test_the_area_under_the_curves_is_the_map(rows):
    labels, scores = np.array([label for label, _ in rows]), np.array([score / 8 for _, score in rows])
    curves = precision_recall(labels, scores, True), precision_recall(labels, scores, False)
    assert 100 * np.mean(np.array(curves)[..., 1]) == pytest.approx(mean_average_precision(labels, scores), abs=0.6)


def test_calibration_compares_scores_with_outcomes():
    points = calibration(np.array([0, 1, 1, 1], bool), np.array([0.11, 0.19, 0.9, 1.0]))
    np.testing.assert_allclose(points, [(0.15, 0.5), (0.95, 1)])


@given(st.lists(st.floats(-1e6, 1e6).map(lambda value: round(value, 5)), min_size=1))
def test_an_axis_holds_its_values(values):
    axis = Axis.spanning("", values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(-1e-3 <= axis.share(value) <= 1 + 1e-3 for value in values)


def test_pose_axes_are_drawn_along_the_face_that_they_were_fitted_to():
    axes = Rotation.from_euler("xyz", [15, -35, 10], degrees=True).as_matrix()[:, :2]
    np.testing.assert_allclose(axis_tips(fit_rotation((_FACE_MM @ axes)[None])[0]), axes, atol=1e-6)
