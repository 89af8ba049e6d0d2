"""Our stages against the stock libraries, through the cache."""

import csv

import av
import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from skimage.data import astronaut
from support import SHARED, TINY_WHISPER, cosines, needs_shared, one_clip, only_features, write_tables, write_video
from torchvision import transforms

import egocache
from egocache.cache_schema.clip import Media
from egocache.cache_schema.entry import Steps
from egocache.pipeline.backbones.rotations import pose_columns, rotation_from_6d
from egocache.pipeline.backbones.sixdrepnet import read_checkpoint
from egocache.pipeline.builtin.clip import lip_squares
from egocache.pipeline.builtin.landmark_pose import _FACE_MM, fit_rotation
from egocache.pipeline.builtin.transcript import TranscriptSettings
from egocache.pipeline.builtin.whisper import WhisperSettings
from egocache.pipeline.extraction import worker
from egocache.pipeline.faces import Face, crop_all
from egocache.pipeline.media.video import pictures_at
from egocache.support.errors import InputError

GRID = SHARED / "video/grid_bbaf2n.mpg"
GRID_BOX = (103, 92, 105, 154)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, monkeypatch):
    """Both paths run on any machine, since bfloat16 is emulated where it is not native."""
    monkeypatch.setattr(worker, "fastest_dtype", lambda device: request.param)
    return request.param


def real_turns(folder, count):
    with (SHARED / "speech/turns.csv").open() as file:
        turns = [row for row in csv.DictReader(file) if row["meeting"] == "EN2002a"][:count]
    utterances = [{"clip": "c", **{key: turn[key] for key in ("speaker", "start", "end")}} for turn in turns]
    with av.open(SHARED / "speech/EN2002a.flac") as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
        samples = samples / -float(np.iinfo(samples.dtype).min)
    return write_tables(folder, [{"clip": "c", "media": SHARED / "speech/EN2002a.flac"}], utterances), samples


def whisper_cosines(samples):
    """Between every cached step and the stock float32 encoder's."""
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    cache, found = egocache.open(), []
    for row in cache.utterances.itertuples():
        waveform = samples[round(row.start * 16000) : round(row.end * 16000)]
        with torch.no_grad():
            stock = model(extractor(waveform, sampling_rate=16000, return_tensors="pt").input_features)
        steps = -(-len(waveform) // 320)
        found.append(cosines(cache.read("whisper", row.id).values, stock.last_hidden_state[0, :steps]))
    return np.concatenate(found)


@needs_shared
def test_whisper_matches_transformers_on_real_speech(tmp_path, dtype):
    data, samples = real_turns(tmp_path / "data", 4)
    egocache.extract(data, stages=["whisper"], settings=TINY_WHISPER)
    found = whisper_cosines(samples)
    assert found.mean() > 0.999
    assert dtype != torch.float32 or found.min() > 0.99999


@needs_shared
def test_thinned_whisper_nears_the_exact_one_as_its_stride_falls(tmp_path):
    data, samples = real_turns(tmp_path / "data", 4)
    errors = []
    for stride in 24, 5, 2:
        settings = {**TINY_WHISPER, "whisper.padding_stride": stride}
        assert egocache.extract(data, stages=["whisper"], settings=settings).computed == 1
        errors.append(1 - whisper_cosines(samples).mean())
    assert 0.2 > errors[0] > errors[1] > errors[2]


@needs_shared
def test_thinning_leaves_whisper_smalls_attention_sinks_in_the_padding(tmp_path):
    """In this turn, several steps of speech become sinks if a thinned step attends to itself in full."""
    data = one_clip(tmp_path / "data", SHARED / "speech/EN2001a.flac", 11.09, 15.53)
    for stride in 1, 5:
        egocache.extract(
            data, stages=["whisper"], settings={"whisper.padding_stride": stride}, exact=True, cache=f"{stride}"
        )
    found = cosines(only_features("1", "whisper").values, only_features("5", "whisper").values)
    assert found.mean() > 0.998
    assert found.min() > 0.85


@pytest.mark.parametrize(
    ("given", "stride"),
    [({}, 5), ({"layer": "-1"}, 5), ({"layer": 8}, 1), ({"model": "other"}, 1), ({"layer": 8, "padding_stride": 3}, 3)],
)
def test_whisper_is_thinned_by_default_only_where_that_is_measured(given, stride):
    assert WhisperSettings.parse(given, "whisper").padding_stride == stride
    if "layer" not in given:  # or the two would not share an encoder pass
        assert TranscriptSettings.parse(given, "transcript").padding_stride == stride


@pytest.mark.parametrize("seconds", [0.004, 29.95, 30])
def test_whisper_is_exact_at_the_edges_of_its_window(tmp_path, seconds):
    samples = np.random.default_rng(0).integers(-3000, 3000, 16000 * 30) / 32768
    sound = write_video(tmp_path / "a.wav", [], [(0, samples)], rate_hz=16000)
    egocache.extract(
        one_clip(tmp_path / "data", sound, 0, seconds), stages=["whisper"], settings=TINY_WHISPER, float32=True
    )
    assert whisper_cosines(samples).min() > 0.9999


@needs_shared
def test_clip_matches_open_clip_on_real_lips(tmp_path, dtype):
    egocache.extract(one_clip(tmp_path / "data", GRID, 1, 1.25, GRID_BOX), stages=["clip"], exact=True)
    cached, landmarks = only_features("cache", "clip"), only_features("cache", "landmarks")
    assert landmarks.present.all()
    assert not cached.extras["from_box"].any()
    faces = [Face.take(picture, np.array(GRID_BOX)) for picture in pictures_at(Media(path=str(GRID)), range(30, 38))]
    squares = lip_squares(faces, Steps(None, None, landmarks.present, {"values": landmarks.values}), margin=0.2)
    crops = crop_all(faces, squares, 224, Image.Resampling.BICUBIC)
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    with torch.no_grad():
        stock = model.eval().encode_image(torch.stack([preprocess(Image.fromarray(crop)) for crop in crops]))
    assert cosines(cached.values, stock).mean() > (0.99999 if dtype == torch.float32 else 0.995)


def test_lips_come_from_the_box_and_are_flagged_where_landmarks_fail(dataset, tmp_path):
    egocache.extract(one_clip(tmp_path / "one", dataset.folder / "0.mp4", 0, 0.25), stages=["clip", "landmark-pose"])
    lips = only_features("cache", "clip")
    assert lips.present.all()
    assert lips.extras["from_box"].all()
    assert not only_features("cache", "landmark-pose").present.any()


def pose_degrees(folder, picture, box):
    video = write_video(folder / "v.mkv", [(t, np.ascontiguousarray(picture)) for t in (0, 0.25)])
    egocache.extract(one_clip(folder, video, 0, 0.25, box), stages=["landmark-pose"], cache=folder / "cache")
    pose = only_features(folder / "cache", "landmark-pose")
    assert pose.present.all()
    return np.degrees(pose.values.mean(axis=0))


@pytest.mark.parametrize("clockwise_degrees", [-20, 15])
def test_landmark_pose_recovers_a_known_roll(tmp_path, clockwise_degrees):
    box, portrait = (178, 68, 94, 110), Image.fromarray(astronaut())
    rolled = portrait.rotate(-clockwise_degrees, Image.Resampling.BICUBIC, center=(225, 123))
    change = pose_degrees(tmp_path / "rolled", rolled, box) - pose_degrees(tmp_path / "upright", portrait, box)
    assert change[2] == pytest.approx(clockwise_degrees, abs=4)


@needs_shared
def test_landmark_pose_flips_yaw_in_a_mirror(tmp_path):
    (picture,) = pictures_at(Media(path=str(SHARED / "video/his_girl_friday.mp4")), [100])
    x, y, width, height = box = 385, 82, 53, 65
    _, yaw, _ = pose_degrees(tmp_path / "plain", picture, box)
    _, mirrored_yaw, _ = pose_degrees(tmp_path / "mirrored", picture[:, ::-1], (640 - x - width, y, width, height))
    assert yaw > 20  # she looks to the picture's left
    assert mirrored_yaw == pytest.approx(-yaw, abs=10)


@needs_shared
def test_faces_in_rotated_video_are_upright(tmp_path):
    video = SHARED / "video/windy_selfie_rotated.mp4"
    egocache.extract(one_clip(tmp_path / "data", video, 1, 1.05, (195, 115, 173, 194)), stages=["landmark-pose"])
    pose = only_features("cache", "landmark-pose")
    assert pose.present.all()
    assert abs(np.degrees(pose.values[:, 2])).max() < 25


@needs_shared
def test_landmarks_are_found_in_a_loose_head_box(tmp_path):
    egocache.extract(one_clip(tmp_path / "a", GRID, 1, 1.25, GRID_BOX), stages=["landmarks"], cache="tight")
    egocache.extract(one_clip(tmp_path / "b", GRID, 1, 1.25, (60, 30, 190, 278)), stages=["landmarks"], cache="loose")
    tight, loose = only_features("tight", "landmarks"), only_features("loose", "landmarks")
    assert loose.present.all()
    assert abs(loose.values - tight.values).mean() < 4


@pytest.mark.parametrize("angles", [(20, 0, 0), (0, 35, 0), (0, 0, 25), (-15, -40, 10)])
def test_landmark_pose_has_6drepnets_conventions(angles, monkeypatch):
    """A face is projected along the axes that the authors' package draws for these angles."""
    from sixdrepnet import utils

    tips = []
    monkeypatch.setattr(utils.cv2, "line", lambda image, start, end, *style: tips.append(end))
    pitch, yaw, roll = angles
    utils.draw_axis(None, yaw, pitch, roll, tdx=0, tdy=0, size=10**6)
    points = _FACE_MM @ (np.array(tips) / 10**6) * 1.7 + (300, 200)
    np.testing.assert_allclose(np.degrees(pose_columns(fit_rotation(points[None]))["values"][0]), angles, atol=0.01)


def authors_model(deploy):
    """With seeded weights that keep the signal alive through all 28 layers."""
    from sixdrepnet.model import SixDRepNet

    torch.manual_seed(0)
    model = SixDRepNet(backbone_name="RepVGG-B1g2", backbone_file="", deploy=deploy, pretrained=False).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            for tensor, mean in (layer.weight, 0.6), (layer.bias, 0), (layer.running_mean, 0), (layer.running_var, 1):
                torch.nn.init.normal_(tensor, mean, 0.05)
    return model


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    model, path = authors_model(deploy=True), tmp_path_factory.mktemp("weights") / "6DRepNet.pth"
    torch.save(model.state_dict(), path)
    return model, path


def test_sixdrepnet_stage_equals_the_authors_package(tmp_path, released):
    from sixdrepnet.utils import compute_euler_angles_from_rotation_matrices

    model, weights = released
    video = write_video(tmp_path / "v.mkv", [(t, astronaut()) for t in (0, 0.25)])
    data = one_clip(tmp_path / "data", video, 0, 0.03, (145, 40, 160, 160))
    egocache.extract(data, stages=["sixdrepnet"], settings={"sixdrepnet.weights": str(weights)}, float32=True)
    (picture,) = pictures_at(Media(path=str(video)), [0])
    head = transforms.functional.to_tensor(picture[8:232, 113:337].copy())  # the box and a fifth on each side
    with torch.no_grad():
        rotation = model(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(head)[None])
    pose = only_features("cache", "sixdrepnet")
    np.testing.assert_allclose(pose.extras["rotation"], rotation, atol=1e-4)
    np.testing.assert_allclose(pose.values, compute_euler_angles_from_rotation_matrices(rotation), atol=1e-4)


def test_unfused_training_snapshots_load(tmp_path):
    model, images = authors_model(deploy=False), torch.randn(2, 3, 64, 64)
    torch.save({"epoch": 30, "model_state_dict": model.state_dict()}, tmp_path / "snapshot.tar")
    with torch.no_grad():
        expected, six = model(images), read_checkpoint(tmp_path / "snapshot.tar")(images)
    assert abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(rotation_from_6d(six.numpy()), expected, atol=1e-4)


@pytest.mark.parametrize(
    "edit", [lambda t: t.pop("layer3.5.rbr_reparam.bias"), lambda t: t.update(extra=torch.ones(1))]
)
def test_checkpoints_load_strictly(tmp_path, released, edit):
    tensors = dict(released[0].state_dict())
    edit(tensors)
    torch.save(tensors, tmp_path / "edited.pth")
    with pytest.raises(InputError, match=r"edited\.pth is not a 6DRepNet checkpoint"):
        read_checkpoint(tmp_path / "edited.pth")


def test_pickled_code_in_a_checkpoint_does_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": MakesAFile()}, tmp_path / "pickled.pth")
    with pytest.raises(InputError, match="plain tensors"):
        read_checkpoint(tmp_path / "pickled.pth")
    assert not (tmp_path / "ran").exists()
