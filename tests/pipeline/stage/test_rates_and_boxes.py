from pathlib import Path

import numpy as np
import pytest
from ego4d_files import box, clip, media_path, person, talk, track, write_download
from PIL import Image, ImageFilter
from recordings import numbered, write_recording
from skimage.data import astronaut
from support import STAGE_FILES, one_clip, only_features, still_boxes, write_tables

import egocache
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.stage import FaceSettings, FaceStage

COLOUR = [STAGE_FILES["colour"]]
FACE, WALL = (85, 35, 55, 60), (195, 20, 50, 60)  # in the astronaut's picture at half its size


def own_stage(base, rate_hz, encode):
    Path("own.py").write_text(f"""
import numpy as np
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import {base}

class Own({base}):
    rate_hz = {rate_hz}

    def columns(self):
        return {{"values": Column.of("float32", feature=1)}}

    def encode(self, given, upstream=None):
        return {encode}
""")
    return ["own.py"]


@pytest.mark.parametrize(("rate_hz", "frames"), [(5, [3, 9, 15, 21, 27]), (4, [3, 11, 18, 25]), (None, [3])])
def test_a_face_stage_gives_steps_at_its_rate(tmp_path, rate_hz, frames):
    data = one_clip(tmp_path / "data", write_recording(tmp_path / "v.mp4", numbered(30)), 0.1, 1)
    egocache.extract(data, stages=own_stage("FaceStage", rate_hz, '{"values": np.ones((len(given), 1))}'))
    assert only_features("cache", "own").times * 30 == pytest.approx(frames)


def test_only_a_face_stage_whose_rate_was_ignored_gets_a_new_key():
    def version(**declared):
        return type("Own", (FaceStage,), {"columns": None, "encode": None, **declared})(FaceSettings()).version

    assert version() == version(rate_hz=30) == version(frame_stride=6) == version(frame_stride=6, rate_hz=5) == 1
    assert version(rate_hz=5) == 2


@pytest.mark.parametrize(("end_s", "expected"), [(10, 0.1), (40, (30 * 0.1 + 10 * 0.5) / 40)])
def test_an_audio_stage_with_no_rate_gives_one_step_for_each_utterance(tmp_path, end_s, expected):
    sound = write_recording(tmp_path / "a.wav", tracks=[np.repeat([0.1, 0.1, 0.1, 0.5], 480_000)])
    stages = own_stage("AudioStage", None, '[{"values": [[each.waveform.mean()]]} for each in given]')
    assert not egocache.extract(one_clip(tmp_path / "data", sound, 0, end_s), stages=stages).failed
    features = only_features("cache", "own")
    assert (features.times.tolist(), features.present.tolist()) == ([0], [True])
    assert features.values[0, 0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("given", "columns", "edge"),
    [
        ((-20, -8, 40, 24), slice(0, 40), "move"),
        ((44, 30, 40, 40), slice(44, 64), "move"),
        ((-20, 0, 40, 24), None, "black"),
    ],
)
def test_a_box_at_the_edge_is_moved_and_cut_as_in_ego4ds_baseline(tmp_path, given, columns, edge):
    ramp = np.broadcast_to((100 + 2 * np.arange(64, dtype=np.uint8))[:, None], (48, 64, 3))
    people = [person("1", track(box(frame, *given) for frame in range(15)))]
    root = write_download(
        tmp_path / "ego4d", train=[clip("c", frames=15, persons=people, talking=[talk("1", 0.1, 0.4)])]
    )
    write_recording(media_path(root, "c", "clips"), [ramp] * 15)
    egocache.extract(root, stages=COLOUR, settings={"colour.picture_edge": edge})
    expected = ramp[:, columns].mean() if columns else ramp[:, :20].mean() / 2
    assert only_features("cache", "colour").values[-1] == pytest.approx([expected] * 3, abs=3)


def test_crops_of_other_datasets_get_no_black_either(tmp_path):
    video = write_recording(tmp_path / "v.mp4", [np.full((48, 64, 3), 200, np.uint8)] * 15)
    egocache.extract(one_clip(tmp_path / "data", video, 0, 0.4, (50, 10, 24, 30)), stages=COLOUR)
    np.testing.assert_allclose(only_features("cache", "colour").values, 200, atol=3)


def extract_boxes(tmp_path, picture, columns=(), end_s=0.5, **boxes):
    video = write_recording(tmp_path / "v.mp4", [picture] * round(4 * end_s + 2), rate_hz=4)
    utterances = [{"clip": "c", "speaker": name, "start": 0, "end": 0.5} for name in boxes]
    rows = [row for name, place in boxes.items() for row in still_boxes("c", 0, end_s, place, name)]
    clips = [{"clip": "c", "media": video, "box_units": "pixels", **dict(columns)}]
    return egocache.extract(write_tables(tmp_path / "data", clips, utterances, rows), stages=COLOUR)


def test_a_person_whose_boxes_lie_on_the_background_is_refused_by_name(tmp_path):
    report = extract_boxes(tmp_path, astronaut()[::2, ::2], ana=WALL)
    assert report.computed == 0
    assert "boxes of ana never hold a face" in report.failures[0]["cause"]


def test_boxes_that_the_user_vouches_for_are_not_judged(tmp_path):
    report = extract_boxes(tmp_path, astronaut()[::2, ::2], {"trust_boxes": "yes"}, ana=WALL)
    assert (report.computed, report.warnings) == (1, [])


@pytest.mark.parametrize(("confidences", "computed"), [([0.8], 0), ([0.8, 0.1] * 8, 1), ([0.1, 0.95], 1)])
def test_one_faint_likeness_to_a_face_does_not_clear_the_background(tmp_path, monkeypatch, confidences, computed):
    given = iter(confidences)
    monkeypatch.setattr(LandmarkFinder, "__call__", lambda _, faces: (None, [next(given, 0.1)]))
    assert extract_boxes(tmp_path, astronaut()[::2, ::2], end_s=2, ana=WALL).computed == computed


def test_blank_boxes_are_refused_even_when_every_face_has_its_box(tmp_path):
    picture = astronaut()[::2, ::2].copy()
    picture[:, 190:] = 150
    report = extract_boxes(tmp_path, picture, ana=FACE, bo=WALL)
    assert "boxes of bo never" in report.failures[0]["cause"]


def test_right_blurred_and_small_faces_pass(tmp_path):
    sharp = Image.fromarray(astronaut()[::2, ::2])
    picture = np.hstack([sharp, sharp.filter(ImageFilter.GaussianBlur(3)), sharp])
    report = extract_boxes(tmp_path, picture, ana=FACE, bo=(256 + 85, 35, 55, 60), far=(200, 200, 12, 16))
    assert (report.computed, report.warnings) == (1, [])


def test_a_face_that_cannot_be_made_out_passes_with_a_warning(tmp_path):
    picture = np.asarray(Image.fromarray(astronaut()[::2, ::2]).filter(ImageFilter.GaussianBlur(14)))
    report = extract_boxes(tmp_path, picture, ana=FACE)
    assert report.computed == 1
    assert "no face could be seen in the boxes of ana" in report.warnings[0]
