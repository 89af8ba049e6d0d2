from itertools import accumulate
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import numbered, numbers_of, tone, write_recording, zero_packets
from support import STAGE_FILES, one_clip, only_features

import egocache
from egocache.cache_schema.clip import Media
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.video import pictures_at, quickest_frames, sample_pictures
from egocache.support.errors import MediaError
from egocache.support.recordings.packets import Timeline
from egocache.support.recordings.survey import survey

COLOURS = np.array([(190, 130, 100), (90, 130, 180), (30, 30, 30), (128, 128, 128)], np.uint8)
QUARTERS = COLOURS.reshape(2, 2, 3).repeat(24, axis=0).repeat(32, axis=1)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def shown(path, frames, **media):
    return list(pictures_at(Media(path=str(path), **media), frames))


def corners(picture):
    return picture[[4, 4, -5, -5], [4, -5, 4, -5]].astype(int)


def as_hdr(picture, transfer):
    """The signal of ITU-R BT.2100 that shows this picture with its white at 203 nits."""
    nits = 203 * (picture / 255) ** 2.4 @ BT709_TO_BT2020.T
    if transfer == "pq":
        power = (nits / 10_000) ** (2610 / 16384)
        return ((107 / 128 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    scene = (nits / 1000) ** (1 / 1.2)
    upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(min=1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize(("transfer", "code"), [("hlg", 18), ("pq", 16)])
def test_hdr_is_tone_mapped_wherever_it_is_seen(tmp_path, transfer, code):
    def tag(file):
        file.streams.video[0].codec_context.color_trc, file.streams.video[0].codec_context.color_primaries = code, 9

    signal = np.rint(255 * as_hdr(QUARTERS, transfer)).astype(np.uint8)
    video = write_recording(tmp_path / "v.mov", [signal] * 30, prepare=tag)
    assert survey(video).picture_quirks == ("hdr",)
    assert np.abs(corners(signal) - COLOURS).max() > 30
    np.testing.assert_allclose(corners(shown(video, [3])[0]), COLOURS, atol=12)
    sample = next(sample_pictures(Media(path=str(video)), 1, lambda _: 0.5))
    np.testing.assert_allclose(corners(sample.picture), COLOURS, atol=12)
    egocache.extract(one_clip(tmp_path / "data", video, 0, 0.5, (4, 4, 16, 16)), stages=[STAGE_FILES["colour"]])
    np.testing.assert_allclose(only_features("cache", "colour").values[0], COLOURS[0], atol=12)


@pytest.mark.parametrize("rotation_deg", [0, 90])
@pytest.mark.parametrize("flip", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
@pytest.mark.parametrize("swaps", [False, True])
def test_all_eight_display_matrices_are_followed(tmp_path, swaps, flip, rotation_deg):
    """ISO 14496-12 shows the stored pixel (x, y) at (x, y) @ matrix."""
    matrix = np.eye(2, dtype=int)[::-1] * flip if swaps else np.eye(2, dtype=int) * flip
    (a, b), (c, d) = (matrix << 16).tolist()
    video = write_recording(
        tmp_path / "v.mp4",
        [QUARTERS] * 2,
        prepare=lambda file: file.streams.video[0].set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30]),
    )
    places = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)]) @ matrix
    if rotation_deg:
        places = places @ [[0, 1], [-1, 0]]  # clockwise, as y points down
    (picture,) = shown(video, [0], rotation_deg=rotation_deg)
    np.testing.assert_allclose(corners(picture), COLOURS[np.lexsort(places.T)], atol=6)
    assert picture.shape[1::-1] == survey(video).size_px(rotation_deg)
    assert survey(video).picture_quirks == (("mirrored",) if np.linalg.det(matrix) < 0 else ())


def test_one_bad_picture_is_masked_and_counted(tmp_path):
    video = write_recording(tmp_path / "v.mp4", numbered(60), video="mjpeg")
    zero_packets(video, "video", lambda number, _: number == 40)
    report = egocache.extract(one_clip(tmp_path / "data", video, 0, 2), stages=[STAGE_FILES["colour"]])
    assert np.flatnonzero(~only_features("cache", "colour").present).tolist() == [40]
    assert "1 face boxes" in report.warnings[0]
    assert "damaged" in report.warnings[0]
    assert list(sample_pictures(Media(path=str(video)), 3, lambda _: 1))[-1].damaged_count == 1


@pytest.mark.parametrize("bad", [0, 15, 19, 22, 59])
@pytest.mark.parametrize(("name", "codec"), [("v.mp4", "libx264"), ("v.mp4", "libvpx-vp9"), ("v.mov", "libx265")])
def test_a_bad_packet_loses_no_more_than_the_pictures_up_to_the_next_keyframe(tmp_path, name, codec, bad):
    options = {"x265-params": "log-level=none:open-gop=0"} if codec == "libx265" else {}
    video = write_recording(tmp_path / name, numbered(60), video=codec, **options)
    whole = numbers_of(shown(video, range(60)))
    (bad_s,) = zero_packets(video, "video", lambda number, _: number == bad)
    found = numbers_of(shown(video, range(60)))
    lost = [frame for frame in range(60) if found[frame] is None]
    assert round(bad_s * 30) in lost
    assert lost[-1] - lost[0] < 15
    assert all(number in (None, whole[frame]) for frame, number in enumerate(found))


def test_damage_that_the_demuxer_skips_is_masked_and_not_frozen(tmp_path):
    noise = np.random.default_rng(0).integers(-9, 10, (48, 64, 1))
    video = write_recording(tmp_path / "v.mkv", [(p + noise).astype(np.uint8) for p in numbered(90)], video="mjpeg")
    assert survey(video).picture_quirks == ()
    content = bytearray(video.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    video.write_bytes(content)
    found = numbers_of(shown(video, range(90)))
    assert survey(video).picture_quirks == ("damaged",)
    assert 0 < found.count(None) < 45
    assert sum(number not in (None, frame) for frame, number in enumerate(found)) <= 1  # the picture that was hit


def test_a_mostly_unreadable_file_is_an_error_but_an_unreadable_stretch_is_not(tmp_path):
    video = write_recording(tmp_path / "v.mp4", numbered(60), video="mjpeg")
    zero_packets(video, "video", lambda number, _: 10 <= number < 30)
    assert numbers_of(shown(video, range(8, 32))) == [8, 9, *[None] * 20, 30, 31]
    zero_packets(video, "video", lambda number, _: number >= 30)
    with pytest.raises(MediaError, match="50 of its 60 video packets"):
        shown(video, range(60))


@pytest.mark.parametrize(
    ("name", "codecs", "flags"),
    [
        ("v.mp4", ("libx264", "aac"), "faststart"),
        ("v.mp4", ("libx264", "aac"), "frag_keyframe+empty_moov"),
        ("v.webm", ("libvpx", "libopus"), ""),
        ("v.mts", ("libx264", "ac3"), ""),
        ("v.avi", ("mjpeg", "pcm_s16le"), ""),
    ],
)
def test_a_recording_that_was_cut_off_keeps_its_beginning(tmp_path, name, codecs, flags):
    def set_flags(file):
        file.container_options.update({"movflags": flags} if flags else {})

    noise = np.random.default_rng(0).normal(0, 0.1, 3 * 48_000)
    video = write_recording(tmp_path / name, numbered(90), [noise], video=codecs[0], audio=codecs[1], prepare=set_flags)
    whole = numbers_of(shown(video, range(90)))
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    found = numbers_of(shown(video, range(90)))
    assert found[:40] == whole[:40]
    assert found[75:] == [None] * 15
    assert 1.4 < sum(sound.heard.sum() for sound in whole_sound(Media(path=str(video)), 16_000)) / 16_000 < 2.4


@pytest.mark.parametrize("starts_s", [(0, 0, 0), (100, 3, 5000)])
@pytest.mark.parametrize(("suffix", "codecs"), [(".mts", ("libx264", "ac3")), (".mpg", ("mpeg2video", "mp2"))])
def test_joined_parts_follow_each_other_with_their_own_sound(tmp_path, suffix, codecs, starts_s):
    video = tmp_path / f"v{suffix}"
    parts = [
        write_recording(
            video, numbered(30, 30 * part), [tone(0.5, 0.6, 1)], video=codecs[0], audio=codecs[1], start_s=start_s
        ).read_bytes()
        for part, start_s in enumerate(starts_s)
    ]
    video.write_bytes(b"".join(parts))
    assert (survey(video).picture_quirks, survey(video).sound_quirks) == (("joined",), ("joined",))
    assert survey(video).duration_s == pytest.approx(3, abs=0.1)
    (sound,) = whole_sound(Media(path=str(video)), 80_000)
    loud = np.flatnonzero(np.abs(sound.waveform) > 0.1)
    onsets_s = loud[np.diff(loud, prepend=-9999) > 1000] / 16_000
    assert numbers_of(shown(video, np.rint(onsets_s * 30).astype(int))) == pytest.approx([15, 45, 75], abs=1)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(20, 60)), min_size=1, max_size=4), st.integers(0, 5))
def test_any_joins_give_rising_times_and_keep_the_streams_in_step(parts, lag):
    """Each part has a start and a length, in tenths of a second. One stream lies `lag` packets behind in the file."""
    stored = [start + tick for start, length in parts for tick in range(length)]
    packets = [
        [
            SimpleNamespace(dts=t, pts=t, duration=1, time_base=0.1, stream_index=n, stream=SimpleNamespace(type=kind))
            for t in stored
        ]
        for n, kind in enumerate(("video", "audio"))
    ]
    places = [(place + lag * stream, stream, place) for stream in (0, 1) for place in range(len(stored))]
    timeline = Timeline(SimpleNamespace(format=av.ContainerFormat("mpegts", "r")))
    list(timeline.follow(packets[stream][place] for _, stream, place in sorted(places)))
    picture, sound = ([packet.pts for packet in own] for own in packets)
    assert picture == sound
    assert np.all(np.array(list(accumulate(picture, max))) - picture <= 3)
    assert picture[-1] - picture[0] < len(stored) + 101 * (len(parts) - 1)


def test_b_frames_in_avi_are_shown_in_order(tmp_path):
    video = write_recording(tmp_path / "v.avi", numbered(90), **{"x264-params": "b-adapt=0"})
    assert survey(video).picture_quirks == ("unordered",)
    assert numbers_of(shown(video, range(90))) == list(range(90))
    assert numbers_of(shown(video, [2, 50, 88])) == [2, 50, 88]


def test_a_change_of_resolution_interlacing_and_full_range_are_ordinary(tmp_path):
    video = tmp_path / "v.ts"
    large = [picture.repeat(2, axis=0).repeat(2, axis=1) for picture in numbered(15, 15)]
    parts = [
        write_recording(video, numbered(15), start_s=1, flags="+ildct+ilme").read_bytes(),
        write_recording(video, large, start_s=1.5).read_bytes(),
    ]
    video.write_bytes(b"".join(parts))
    assert numbers_of(shown(video, range(30))) == pytest.approx(range(30), abs=1)
    full_range = write_recording(tmp_path / "v.avi", [QUARTERS], video="mjpeg")
    np.testing.assert_allclose(corners(shown(full_range, [0])[0]), COLOURS, atol=4)
    assert survey(video).picture_quirks == survey(full_range).picture_quirks == ()


def test_the_quickest_frames_are_the_keyframes(tmp_path):
    video = write_recording(tmp_path / "v.mp4", numbered(60), video="libvpx-vp9", keyint_min="15")
    assert quickest_frames(Media(path=str(video))) == [0, 15, 30, 45]
    assert quickest_frames(Media(path=str(video), offset_s=0.4, duration_s=1)) == [3, 18]
