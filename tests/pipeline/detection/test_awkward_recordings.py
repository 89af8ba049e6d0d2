"""One real sentence, saved as devices save it. Each form must give what the plain one gives."""

import shutil
import subprocess

import av
import numpy as np
import pytest
from recordings import write_recording, zero_packets
from support import SHARED, cosines, needs_shared, only_features, write_tables

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.video import pictures_at

pytestmark = needs_shared
SENTENCE = ("face1", 0.64, 2.4)


def grid(name):
    """A GRID clip's 75 pictures at 25 Hz, and its sound."""
    path = SHARED / f"video/grid_{name}.mpg"
    with av.open(path) as file:
        pictures = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    (sound,) = whole_sound(Media(path=str(path)), 200_000, 48_000)
    return pictures, np.pad(sound.waveform, (0, 144_000 - len(sound.waveform)))


def save(path, pictures, *tracks, **options):
    return write_recording(path, pictures, tracks, rate_hz=25, **options)


def assert_speech(source, *expected):
    report = egocache.extract(source, stages=["speakers"])
    assert not report.failed, report.failures
    found = egocache.open().utterances
    assert list(found.speaker) == [speaker for speaker, *_ in expected]
    np.testing.assert_allclose(found[["start", "end"]], [times_s for _, *times_s in expected], atol=0.07)
    return report


def test_sideways_faces_are_named_as_such_and_can_be_turned(tmp_path):
    pictures, sound = grid("lwbsza")
    video = save(tmp_path / "v.mkv", [np.rot90(picture) for picture in pictures], sound)
    report = assert_speech(video, ("unseen", *SENTENCE[1:]))
    assert "sideways" in report.warnings[0]
    assert "--rotate 90" in report.warnings[0]
    egocache.ingest(video, rotate=90)
    assert_speech(None, SENTENCE)


def test_one_bad_picture_and_nine_channels_in_opposite_phase(tmp_path):
    pictures, sound = grid("lwbsza")
    video = save(tmp_path / "v.mov", pictures, np.outer([1, -1] * 4 + [1], sound), video="mjpeg")
    zero_packets(video, "video", lambda number, _: number == 69)
    assert "damaged" in assert_speech(video, SENTENCE).warnings[0]


def test_joined_parts_each_have_their_own_face(tmp_path):
    video = tmp_path / "v.mts"
    video.write_bytes(b"".join(save(video, *grid(name), audio="ac3").read_bytes() for name in ("lwbsza", "brbk7n")))
    assert_speech(video, SENTENCE, ("face2", 3.52, 5.12))


def test_quiet_sound_in_a_file_of_its_own(tmp_path):
    pictures, sound = grid("lwbsza")
    audio = save(tmp_path / "audio.wav", [], sound[24_000:] / 100, audio="pcm_f32le")
    clips = [{"clip": "c", "media": save(tmp_path / "world.mp4", pictures), "audio": audio, "audio_offset": 0.5}]
    assert_speech(write_tables(tmp_path / "tables", clips, []), SENTENCE)


def test_a_browsers_webm_keeps_its_face(tmp_path):
    pictures, sound = grid("bbaf2n")
    video = save(tmp_path / "v.webm", pictures, sound, video="libvpx", audio="libopus", b="1M")
    assert_speech(video, ("face1", 0.96, 2.14))


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command, for its conversion to HLG")
def test_hdr_gives_the_lip_features_of_the_plain_picture(tmp_path):
    to_hlg = (
        "setparams=colorspace=smpte170m:color_primaries=bt709:color_trc=bt709:range=tv,zscale=t=linear:npl=203,"
        "format=gbrpf32le,zscale=p=bt2020:t=arib-std-b67:m=bt2020nc:r=tv:npl=203,format=yuv420p10le"
    )
    plain, hdr = SHARED / "video/grid_lwbsza.mpg", tmp_path / "hdr.mkv"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", plain, "-vf", to_hlg, "-c:v", "ffv1", "-c:a", "copy", hdr], check=True
    )
    for cache, video in ("plain", plain), ("hdr", hdr):
        egocache.extract(video, stages=["clip"], settings={"clip.frame_stride": 6}, cache=cache)
    assert cosines(only_features("plain", "clip").values, only_features("hdr", "clip").values).mean() >= 0.97
    expected, found = (next(pictures_at(Media(path=str(video)), [30]))[108:243, 113:219] for video in (plain, hdr))
    assert np.abs(found.astype(int) - expected).mean() < 4
