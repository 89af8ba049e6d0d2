"""The stages that look at everyone: whom and when they cover, and what they see."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from ego4d_files import write_segment
from hypothesis import given, strategies
from hypothesis import settings as hypothesis_settings
from image_models import save_timm
from PIL import Image, ImageFilter
from skimage.data import astronaut
from support import STAGE_FILES, cosines, flat, only_features, still_boxes, write_tables, write_video

import egocache
from egocache.cache_schema.annotations import Boxes, Span
from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import frames_of
from egocache.pipeline.backbones.image_model import ImageModel
from egocache.pipeline.backbones.mtcnn import LandmarkFinder
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.builtin.body import Body
from egocache.pipeline.builtin.clip_face import ClipFace, quality
from egocache.pipeline.builtin.magface import MagFace
from egocache.pipeline.extraction import face_pass
from egocache.pipeline.faces import Face
from egocache.pipeline.media.video import pictures_at
from egocache.support.errors import InputError

FACE = (178, 68, 94, 110)
TIMES_MS = strategies.integers(0, 6000)


def stage_of(kind, **settings):
    return kind(kind.Settings.parse(settings, "stage"))


@hypothesis_settings(max_examples=40)
@given(
    turns=strategies.lists(strategies.tuples(strategies.sampled_from("ab"), TIMES_MS, strategies.integers(1, 2500))),
    boxes=strategies.lists(strategies.tuples(strategies.sampled_from("bc"), TIMES_MS), max_size=30),
    stride=strategies.sampled_from([1, 6, 15]),
)
def test_rows_are_every_sampled_box_in_a_window_and_every_sampled_frame_of_speech(turns, boxes, stride):
    spans = [Span(speaker, start, start + length) for speaker, start, length in turns]
    faces = Boxes.of([person for person, _ in boxes], [ms / 1000 for _, ms in boxes], np.ones((len(boxes), 4)))
    clip = SimpleNamespace(spans=spans, speakers=sorted({s.speaker for s in spans}), faces=faces, media=None)
    wanted = face_pass.Wanted.by(stage_of(ClipFace, context_s=1, rate_hz=30 / stride), clip)

    speech = {(frame, span.speaker) for span in spans for frame in frames_of(span.start_ms, span.end_ms)}
    covered = {frame for frame, _ in speech}.union(*(frames_of(span.end_ms - 1000, span.end_ms) for span in spans))
    frames = np.array(sorted(covered), dtype=int)
    seen = {(frame, person) for person in "bc" for frame in frames[~np.isnan(faces.at(person, frames)[:, 0])]}
    rows = [(frame, wanted.people[track]) for frame, track in zip(wanted.frame, wanted.track, strict=True)]
    assert rows == sorted(row for row in speech | seen if row[0] >= 0 and row[0] % stride == 0)
    assert wanted.has_box.tolist() == [row in seen for row in rows]


def test_a_rate_off_the_frame_grid_is_refused():
    with pytest.raises(InputError, match=r"rate_hz=4.*must divide 30"):
        stage_of(Body, rate_hz=4)


@pytest.fixture
def scene(tmp_path):
    """`a` speaks from 2 s. `b` only listens, has a body box for the first second, and a face box throughout."""
    video = write_video(tmp_path / "v.mkv", [(t, astronaut()[:384].copy()) for t in (0, 3)])
    faces = still_boxes("c", 0, 3, FACE) + still_boxes("c", 0, 3, (400, 20, 16, 20), "b")
    bodies = still_boxes("c", 0, 1, (448, 96, 128, 192), "b")
    boxes = [row | {"kind": "face"} for row in faces] + [row | {"kind": "body"} for row in bodies]
    utterances = [{"clip": "c", "speaker": "a", "start": 2, "end": 3}]
    egocache.ingest(write_tables(tmp_path / "data", [{"clip": "c", "media": video}], utterances, boxes))
    return next(pictures_at(Media(path=str(video)), [0]))


def steps_of(stage, person):
    cache = egocache.open()
    entry = cache.entry(cache.recipe(stage), "c")
    return entry.read(entry.rows_during(Span(person, 0, 3000)))


def test_body_is_resnet_18_on_given_boxes_and_else_on_estimated_ones(scene):
    egocache.extract(stages=["body"], settings={"body.context_s": 2.5})
    listener = steps_of("body", "b")
    assert listener.time_s.tolist() == [0.5, 1, 1.5, 2, 2.5]
    assert listener.columns["from_face"].tolist() == [False, False, True, True, True]
    given_box, estimated_box = listener.columns["box"][[0, -1]] * (512, 384, 512, 384)
    np.testing.assert_allclose(given_box, (448, 96, 64, 192))  # the half that is in view
    np.testing.assert_allclose(estimated_box, (376, 12, 64, 140), rtol=1e-5)

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    inputs = timm.data.resolve_model_data_config(model) | {"crop_pct": 1, "crop_mode": "squash"}
    with torch.no_grad():
        stock = model(timm.data.create_transform(**inputs)(Image.fromarray(scene[96:288, 448:]))[None])
    assert cosines(listener.columns["values"][0], stock[0]) > 0.995


def test_one_pass_decodes_for_speakers_and_participants_alike(scene, tmp_path, monkeypatch):
    save_timm(tmp_path / "model")
    passes = []
    monkeypatch.setattr(
        face_pass,
        "pictures_at",
        lambda media, frames, **how: passes.append(frames) or pictures_at(media, frames, **how),
    )
    settings = {"body.model": "model", "clip-face.model": "model", "clip-face.library": "timm"}
    egocache.extract(stages=["body", STAGE_FILES["colour"], "clip-face"], settings=settings)
    assert passes == [[0, 15, 30, 45, *range(60, 90)]]
    assert egocache.open().entry(egocache.open().recipe("colour"), "c").tracks == ["a"]
    assert steps_of("clip-face", "a").columns["quality"].min() > steps_of("clip-face", "b").columns["quality"].max()


def test_ego4ds_box_only_framing_hides_nothing_from_magface_and_body(tmp_path):
    body = stage_of(Body)
    with mock.patch.object(ImageModel, "of") as model:
        model.return_value.load.return_value = SimpleNamespace(size_px=(8, 8), resample=Image.Resampling.BOX)
        body.load(None)
    video = write_video(tmp_path / "v.mkv", [(0, flat(0))])
    media, box = Media(path=str(video), box_only=True, box_frame_width=1024), 2.0 * np.array(FACE)
    face, aligned, whole = (
        face_pass.take_face(stage, media, astronaut(), box) for stage in (stage_of(ClipFace), stage_of(MagFace), body)
    )
    assert face.patch.size == (224, 224)
    assert aligned.has_surroundings
    assert aligned.box.tolist() == list(FACE)
    assert (whole.place * 512).tolist() == list(FACE)


def test_test_set_segments_have_faces_and_no_bodies(tmp_path):
    save_timm(tmp_path / "model")
    write_segment(tmp_path / "ego4d", "a" * 32, np.zeros(16000), {15: Image.fromarray(astronaut()[68:178, 178:272])})
    settings = {"body.model": "model", "clip-face.model": "model", "clip-face.library": "timm"}
    report = egocache.extract(tmp_path / "ego4d", stages=["body", "clip-face"], settings=settings)
    assert only_features("cache", "clip-face").present.tolist() == [False, True]
    assert only_features("cache", "body").present.tolist() == [False, False]
    assert "without the picture around them" in str(report.warnings)


def test_quality_falls_with_blur_distance_and_a_missing_face():
    portrait = Image.fromarray(astronaut())
    pictures = portrait, portrait.filter(ImageFilter.GaussianBlur(1.5)), portrait.reduce(3), portrait.rotate(180)
    faces = [Face.take(np.asarray(picture), np.array(FACE) * picture.width / 512) for picture in pictures]
    sharp, *others = quality(faces, *LandmarkFinder(Runtime(torch.device("cpu"), torch.float32))(faces))
    assert max(others) < sharp / 2


def test_quality_falls_as_a_face_turns():
    frontal = np.array([(-31.5, 0), (31.5, 0), (0, 36), (-26, 72.5), (26, 72.5)])
    turned = frontal * (0.5, 1) + np.outer((0, 0, 30, 3, 3), (np.sin(np.pi / 3), 0))  # by 60 degrees
    faces = [Face.take(astronaut(), np.array(FACE))] * 2
    facing, aside = quality(faces, np.stack([frontal, turned]), np.ones(2))
    assert aside == pytest.approx(facing / 2)
