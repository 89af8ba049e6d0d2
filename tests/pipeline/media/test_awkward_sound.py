import av
import numpy as np
import pytest
from av.stream import Disposition
from recordings import numbered, tone, write_recording, zero_packets
from support import STAGE_FILES, one_clip, only_features

import egocache
from egocache.cache_schema.annotations import Boxes
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import sounds_at
from egocache.prediction import rendering
from egocache.support.errors import MediaError
from egocache.support.recordings.survey import survey

FIRST, SECOND = tone(0.1, 0.4, 2), tone(1.1, 1.4, 2)
LEVEL = 0.3 / np.sqrt(2)


def levels(path, *starts_s, **media):
    """The loudness in the tenth of a second from each start, as a share of a tone's."""
    windows = [range(round(start_s * 16_000), round((start_s + 0.1) * 16_000)) for start_s in starts_s]
    return [sound.waveform.std() / LEVEL for sound in sounds_at(Media(path=str(path), **media), windows)]


@pytest.mark.parametrize("signs", [(1, -1), (1, -1, -1, 1), (1,) * 9, (1,) * 16, (1, -1) * 16])
def test_opposite_phase_and_many_channels_give_the_sound(tmp_path, signs):
    path = write_recording(tmp_path / "v.mkv", tracks=[np.outer(signs, FIRST)])
    assert levels(path, 0.2) == pytest.approx([1], abs=0.02)
    assert survey(path).sound_quirks == ("channels",)


def test_opposite_phase_is_noticed_in_a_long_recording(tmp_path):
    path = write_recording(tmp_path / "v.mp4", tracks=[np.outer((1, -1), tone(9, 11, 20))], audio="aac")
    assert levels(path, 10) == pytest.approx([1], abs=0.05)


@pytest.mark.parametrize(
    ("name", "count", "layout", "channel"),
    [
        ("v.wav", 3, "2.1", 2),
        ("v.mkv", 3, None, 2),
        ("v.wav", 6, "5.1", 3),
        ("v.mkv", 7, None, 3),
        ("v.mov", 8, "7.1", 3),
    ],
)
def test_an_arrays_channel_is_no_subwoofers(tmp_path, name, count, layout, channel):
    samples = np.outer(np.arange(count) == 0, FIRST) + np.outer(np.arange(count) == channel, SECOND)
    path = write_recording(tmp_path / name, tracks=[(samples, layout)])
    assert levels(path, 0.2, 1.2) == pytest.approx([1 / count] * 2, rel=0.02)


def test_true_surround_and_unrelated_channels_keep_ffmpegs_downmix(tmp_path):
    surround = np.outer(np.arange(6) == 2, FIRST / 3) + np.outer(np.arange(6) == 3, 3 * tone(0, 2, 2, hz=60))
    path = write_recording(tmp_path / "v.wav", tracks=[(surround, "5.1")])
    assert survey(path).sound_quirks == ()
    assert levels(path, 1.2) == [0]
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 48_000))
    for number, stereo in enumerate([noise, np.stack([FIRST, SECOND]), np.outer((1, 0), FIRST), 0 * noise]):
        assert survey(write_recording(tmp_path / f"{number}.wav", tracks=[stereo])).sound_quirks == ()


def test_each_microphones_track_is_heard_unless_one_is_chosen(tmp_path):
    video = write_recording(tmp_path / "v.mp4", tracks=[FIRST + SECOND / 30, SECOND + FIRST / 30], audio="aac")
    assert levels(video, 0.2, 1.2) == pytest.approx([1, 1], abs=0.1)
    assert levels(video, 0.2, 1.2, sound_tracks=(2,)) == pytest.approx([0, 1], abs=0.1)
    report = egocache.extract(one_clip(tmp_path / "data", video, 0, 2), stages=[STAGE_FILES["loudness"]])
    assert "tracks 1, 2" in report.warnings[0]
    with pytest.raises(MediaError, match="has 2 sound tracks"):
        levels(video, 0.2, sound_tracks=(3,))


@pytest.mark.parametrize("second", ["language", "commentary", "spatial", "copy", "silent", "undecodable"])
def test_other_tracks_are_not_microphones(tmp_path, second):
    def describe(file):
        main, other = file.streams.audio
        main.disposition, main.metadata["language"] = Disposition.default, "eng"
        other.metadata["language"] = "deu" if second == "language" else "eng"
        if second == "commentary":
            other.disposition = Disposition.comment

    other = {"spatial": (np.outer([1] * 4, SECOND), "quad"), "copy": FIRST / 2, "silent": 0 * FIRST}.get(second, SECOND)
    video = write_recording(tmp_path / "v.mkv", tracks=[FIRST, other], prepare=describe)
    if second == "undecodable":
        video.write_bytes(b"A_UNKNOWN/APA".join(video.read_bytes().rsplit(b"A_PCM/INT/LIT", 1)))
    assert survey(video).sound_quirks == ()
    assert levels(video, 0.2, 1.2) == pytest.approx([1, 0], abs=0.02)


@pytest.mark.parametrize("offset_s", [0, 0.5, -0.5])
def test_sound_in_a_file_of_its_own_is_placed_by_its_offset(tmp_path, offset_s):
    video = write_recording(tmp_path / "world.mkv", numbered(60), [FIRST])
    sound = Media(path=str(write_recording(tmp_path / "audio.wav", tracks=[SECOND])), offset_s=offset_s)
    assert levels(video, 0.2, 1.0 - offset_s, 1.1 - offset_s, sound=sound) == pytest.approx([0, 0, 1], abs=0.05)


def test_bad_sound_packets_are_masked_and_shift_nothing(tmp_path):
    video = write_recording(tmp_path / "v.mp4", tracks=[tone(0, 1.5, 2)], audio="aac")
    bad_s = zero_packets(video, "audio", lambda number, _: 30 <= number < 40)
    report = egocache.extract(one_clip(tmp_path / "data", video, 0, 2), stages=[STAGE_FILES["loudness"]])
    loudness = only_features("cache", "loudness")
    assert loudness.times[~loudness.present][[0, -1]] == pytest.approx([bad_s[0], bad_s[-1]], abs=0.03)
    assert loudness.times[loudness.values[:, 0] > 0.1][-1] == pytest.approx(1.48)
    assert "0.2 s of speech" in report.warnings[0]
    zero_packets(video, "audio", lambda number, _: number >= 40)
    with pytest.raises(MediaError, match="audio packets cannot be decoded"):
        levels(video, 1.8)


def test_an_utterance_of_one_millisecond_has_a_step_of_sound_and_of_picture(tmp_path):
    video = write_recording(tmp_path / "v.mkv", numbered(30), [FIRST])
    stages = [STAGE_FILES["loudness"], STAGE_FILES["colour"]]
    assert not egocache.extract(one_clip(tmp_path / "data", video, 0.2, 0.201), stages=stages).failed
    for stage in "loudness", "colour":
        features = only_features("cache", stage)
        assert (features.times.tolist(), features.present.tolist()) == ([0.2], [True])


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [([np.stack([FIRST, SECOND])], [[1, 0], [0, 1]]), ([np.outer([1] * 9, FIRST)], [[1, 0], [1, 0]])],
    ids=["stereo", "array"],
)
def test_a_rendering_keeps_left_and_right_apart_and_gives_an_array_to_both(tmp_path, tracks, expected):
    video = write_recording(tmp_path / "v.mkv", numbered(2), tracks)
    output = rendering.destination(tmp_path / "out.mp4", "v")
    assert rendering.render(Media(path=str(video)), rendering.Annotator([], Boxes.of(), None), output)
    with av.open(output.path) as file:
        sides = np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)])
    found = [[side[start : start + 4800].std() / LEVEL for start in (9600, 57_600)] for side in sides]
    np.testing.assert_allclose(found, expected, atol=0.1)
