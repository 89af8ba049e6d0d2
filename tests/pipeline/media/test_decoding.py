import tracemalloc

import av
import numpy as np
import pytest
from ego4d_files import box, clip, media_path, person, talk, track, write_download
from support import (
    CHEAP,
    SHARED,
    STAGE_FILES,
    flat,
    needs_shared,
    one_clip,
    only_features,
    still_boxes,
    write_tables,
    write_video,
)

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import sounds_at
from egocache.pipeline.media.video import pictures_at

STEADY = np.arange(120) / 30
VARIABLE = np.r_[np.arange(0, 1, 1 / 60), 1.0, 1.4, 1.7, np.arange(2, 4, 1 / 20)]


def click(at_s, seconds, rate_hz=48000):
    waveform = np.zeros(round(seconds * rate_hz))
    waveform[round(at_s * rate_hz) :][: rate_hz // 200] = 0.8
    return waveform


def clip_in_pixels(folder, media, end_s, box=(16, 8, 24, 24)):
    """States the unit, as ingest would take these boxes for shares or percentages."""
    utterance = {"clip": "c", "speaker": "a", "start": 0, "end": end_s}
    clips = [{"clip": "c", "media": media, "box_units": "pixels"}]
    return write_tables(folder, clips, [utterance], still_boxes("c", 0, end_s, box))


def onset_s(features, level):
    return features.times[features.values[:, 0] > level][0]


@pytest.mark.parametrize(
    ("name", "picture_times", "sounds", "shift_s"),
    [
        ("steady.mp4", STEADY, [(0, click(2.005, 4))], 0),
        ("variable.mp4", VARIABLE, [(0, click(2.005, 4))], 0),
        ("late-sound.mp4", STEADY, [(0.7, click(1.305, 3))], 0),
        ("late-sound.mkv", VARIABLE, [(0.7, click(1.305, 3))], 0),
        ("late-picture.mkv", STEADY[24:], [(0, click(2.005, 4))], 0),
        ("dropout.mkv", STEADY, [(0, np.zeros(48000)), (1.6, click(0.405, 2))], 0),
        ("starts-at-10s.mkv", STEADY, [(0, click(2.005, 4))], 10),
    ],
)
def test_flash_and_click_land_at_two_seconds(tmp_path, name, picture_times, sounds, shift_s):
    pictures = [(t + shift_s, flat(255 if 1.999 < t < 2.09 else 0)) for t in picture_times]
    video = write_video(tmp_path / name, pictures, [(t + shift_s, waveform) for t, waveform in sounds])
    egocache.extract(one_clip(tmp_path / "data", video, 0.5, 3.5), stages=CHEAP)
    assert onset_s(only_features("cache", "colour"), 128) == pytest.approx(2.0)
    assert onset_s(only_features("cache", "loudness"), 0.4) == pytest.approx(2.0)


def test_what_the_file_lacks_is_masked_and_reported(tmp_path):
    pictures = [(t, flat(200)) for t in STEADY[30:90]]
    video = write_video(tmp_path / "v.mkv", pictures, [(0, np.full(24000, 0.5)), (2, np.full(24000, 0.5))])
    report = egocache.extract(one_clip(tmp_path / "data", video, 0, 4), stages=CHEAP)
    colour, loudness = only_features("cache", "colour"), only_features("cache", "loudness")
    assert np.flatnonzero(colour.present).tolist() == list(range(30, 90))
    assert np.flatnonzero(loudness.present).tolist() == [*range(25), *range(100, 125)]
    assert "no sound for 3.0 s" in report.warnings[0]
    assert "60 face boxes" in report.warnings[1]


@pytest.mark.parametrize("box", [(0.2, 0.2, 0.3, 0.3), (500, 500, 20, 20), (0, 0, 90_000, 90_000)])
def test_boxes_that_do_not_fit_the_picture_are_masked_and_reported(dataset, tmp_path, box):
    report = egocache.extract(clip_in_pixels(tmp_path / "one", dataset.folder / "0.mp4", 1, box), stages=CHEAP)
    assert not only_features("cache", "colour").present.any()
    assert "must be in pixels" in report.warnings[0]


@pytest.mark.parametrize(("name", "codec"), [("v.mp4", "libx264"), ("v.mkv", "libx264"), ("v.webm", "libvpx-vp9")])
def test_jumping_gives_the_pictures_that_playing_does(tmp_path, name, codec):
    pictures = [(frame / 30, flat(frame % 250)) for frame in range(400)]
    media = Media(path=str(write_video(tmp_path / name, pictures, codec=codec)))
    played = list(pictures_at(media, range(400)))
    for frames in [45, 46, 119, 120, 300, 399], [389], [0, 240, 241]:
        for frame, picture in zip(frames, pictures_at(media, frames), strict=True):
            np.testing.assert_array_equal(picture, played[frame])
    assert [round(picture.mean()) for picture in played[:250]] == pytest.approx(range(250), abs=3)


def test_boxes_that_go_on_after_the_picture_are_masked_across_chunks(tmp_path):
    video = write_video(tmp_path / "v.mp4", [(frame / 30, flat(frame)) for frame in range(250)])
    report = egocache.extract(one_clip(tmp_path / "data", video, 0.5, 10), stages=[STAGE_FILES["colour"]])
    found = only_features("cache", "colour")
    assert found.values[found.present, 0] == pytest.approx(range(15, 250), abs=3)
    assert "50 face boxes" in report.warnings[0]


@pytest.mark.parametrize("folder", ["clips", "clips_540ss", "full_scale", "video_540ss"])
def test_every_form_of_ego4d_video_gives_the_same_face_at_the_same_time(tmp_path, folder):
    """The flash is at frame 30 of the clip, inside the box. The picture starts after the sound, as in Ego4D."""
    is_whole, size = folder in ("full_scale", "video_540ss"), 540 if "540" in folder else 720
    lead = 150 * is_whole

    def picture(frame):
        pixels = flat(0, size, size)
        pixels[size // 2 :, size // 2 :] = 255 * (frame == lead + 30)
        return pixels

    boxes = track(box(frame, 400, 400, 100, 100) for frame in range(60))
    record = clip(
        "c",
        video_uid="v",
        frames=60,
        video_start_frame=150,
        persons=[person("1", boxes)],
        talking=[talk("1", 0.5, 1.9)],
    )
    root = write_download(tmp_path / "ego4d", train=[record], sizes={"v": (720, 720)})
    pictures = [(0.021 + frame / 30, picture(frame)) for frame in range(lead + 60)]
    sound = click(0.021 + lead / 30 + 1.005, lead / 30 + 2)
    write_video(media_path(root, "v" if is_whole else "c", folder), pictures, [(0, sound)])
    egocache.extract(root, stages=CHEAP)
    colour = only_features("cache", "colour")
    assert colour.times[colour.values[:, 0] > 250].tolist() == [1.0]
    assert onset_s(only_features("cache", "loudness"), 0.4) == pytest.approx(1.0)


def test_overlapping_and_long_utterances_get_their_own_sound(tmp_path):
    waveform = np.random.default_rng(0).integers(-9000, 9000, 16000 * 70) / 32768
    media = Media(path=str(write_video(tmp_path / "a.wav", [], [(0, waveform)], rate_hz=16000)))
    windows = [range(100, 480_100), range(200, 900), range(480_100, 500_000), range(1_000_000, 1_000_001)]
    for window, sound in zip(windows, sounds_at(media, windows), strict=True):
        np.testing.assert_array_equal(sound.waveform, waveform[window.start : window.stop])
    egocache.extract(one_clip(tmp_path / "data", media.path, 1, 66.01), stages=[STAGE_FILES["loudness"]])
    np.testing.assert_allclose(only_features("cache", "loudness").times, 1 + np.arange(3251) / 50)


def test_memory_does_not_grow_with_length(tmp_path):
    def peak_bytes(seconds):
        pictures = [(t, flat(9, 240, 320)) for t in range(seconds)]
        media = Media(
            path=str(write_video(tmp_path / f"{seconds}.mkv", pictures, [(0, np.zeros(8000 * seconds))], 8000))
        )
        tracemalloc.start()
        assert sum(picture is not None for picture in pictures_at(media, range(0, 30 * seconds, 30))) == seconds
        assert all(s.heard.any() for s in sounds_at(media, (range(t * 16000, t * 16000 + 800) for t in range(seconds))))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(200) < 2 * peak_bytes(10) + 100_000


@needs_shared
@pytest.mark.parametrize("path", sorted([*SHARED.glob("containers/*"), *SHARED.glob("video/*")]), ids=lambda p: p.name)
def test_real_files_give_what_they_hold(tmp_path, path):
    report = egocache.extract(clip_in_pixels(tmp_path / "data", path, 20), stages=CHEAP)
    assert report.failed == 0, report.failures
    with av.open(path) as file:
        video, audio = file.streams.best("video"), file.streams.best("audio")
        frames = list(file.decode(*filter(None, (video, audio))))
    pictures = [frame for frame in frames if isinstance(frame, av.VideoFrame)]
    sound_s = sum(frame.samples / frame.sample_rate for frame in frames if isinstance(frame, av.AudioFrame))
    picture_s = pictures[-1].time + pictures[-1].duration * pictures[-1].time_base - pictures[0].time if video else 0
    assert only_features("cache", "colour").present.sum() / 30 == pytest.approx(picture_s, abs=0.05)
    assert only_features("cache", "loudness").present.sum() / 50 == pytest.approx(sound_s, abs=0.05)
