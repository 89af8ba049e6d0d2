"""The detectors: on real recordings where there are any, and on synthetic signals and pictures."""

import csv
import warnings
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.data import astronaut
from support import SHARED, needs_shared, write_tables, write_video

import egocache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Media
from egocache.pipeline.backbones.vad import VoiceDetector
from egocache.pipeline.builtin.landmarks import Landmarks
from egocache.pipeline.detection.lips import LipMotion
from egocache.pipeline.detection.speech import STEP_S, Voice
from egocache.pipeline.detection.tracking import Tracker
from egocache.pipeline.detection.turns import Turn, find_turns, join, mark_wearer, spans_of, split_long
from egocache.pipeline.extraction.face_pass import take_face
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.video import TimedPicture, pictures_at

VIDEO = SHARED / "video"


def detected(path):
    """The tracks, as (seconds, boxes) by person, and the utterances of one file."""
    report = egocache.extract(path, stages=["speakers"])
    assert not report.failed, report.failures
    cache = egocache.open()
    (clip,) = cache.catalog.clips.values()
    boxes = read_boxes(cache.store, clip.annotations["faces"])
    own = {person: boxes.person == index for index, person in enumerate(boxes.people)}
    return {person: (boxes.time_ms[rows] / 1000, boxes.xywh[rows]) for person, rows in own.items()}, cache.utterances


def sound_of(path):
    return np.concatenate([sound.waveform for sound in whole_sound(Media(path=str(path)), 16_000)])


def test_voice_detector_equals_the_packages_own_and_ignores_how_sound_is_cut():
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)
    sample = next(Path(egocache.__file__).parent.glob("demo/sample/v2/clips/132d*.mp4"))
    waveform, detector = sound_of(sample)[:60_000], VoiceDetector()
    with warnings.catch_warnings(action="ignore"):
        expected = silero_vad.load_silero_vad().audio_forward(torch.from_numpy(waveform), 16_000)[0].numpy()
    assert expected.min() < 0.1 < 0.9 < expected.max()
    np.testing.assert_allclose(detector(waveform), expected, atol=1e-3)
    hear = detector.listener()
    np.testing.assert_allclose(np.r_[hear(waveform[:20_480]), hear(waveform[20_480:])], expected, atol=1e-3)


@needs_shared
@pytest.mark.parametrize("name", ["bbaf2n", "brbk7n", "lwbsza", "swwp2s"])
def test_a_grid_clip_has_one_unbroken_track_that_speaks(name):
    tracks, utterances = detected(VIDEO / f"grid_{name}.mpg")
    assert list(tracks) == list(utterances.speaker) == ["face1"]
    np.testing.assert_allclose(tracks["face1"][0], np.arange(30) / 10)


@needs_shared
def test_the_man_at_the_lectern_speaks_and_the_man_beside_him_does_not():
    tracks, utterances = detected(VIDEO / "white_house_statement.mp4")
    assert [len(times_s) for times_s, _ in tracks.values()] == [88, 88]
    on_the_right = max(tracks, key=lambda person: tracks[person][1][:, 0].mean())
    assert set(utterances.speaker) == {on_the_right}
    assert (utterances.end - utterances.start).sum() > 6


@needs_shared
def test_no_track_spans_two_people_in_a_rotated_video_that_swings_between_three():
    tracks, _ = detected(VIDEO / "windy_selfie_rotated.mp4")
    # Model-labelled from the frames: who is in view until when. Of two, the first is in the picture's left half.
    ends_s = [1.35, 1.55, 2.35, 3.55, 4.35, 4.55, 7.15, 7.65, 8.65, 9.55, 18]
    in_view = ["a", "ba", "b", "c", "b", "ba", "a", "b", "c", "ba", "a"]
    people = [
        {
            in_view[np.searchsorted(ends_s, time_s)][0 if x < 320 else -1]
            for time_s, x in zip(times_s, boxes[:, 0] + boxes[:, 2] / 2, strict=True)
        }
        for times_s, boxes in tracks.values()
    ]
    assert [len(own) for own in people] == [1] * len(people)
    assert set().union(*people) == {"a", "b", "c"}
    assert len(tracks) <= 12
    times_s, boxes = map(np.concatenate, zip(*tracks.values(), strict=True))
    assert not ((times_s >= 11.5) & (times_s <= 14.5)).any()
    assert np.median(boxes[:, 3] / boxes[:, 2]) > 1.1  # upright faces are taller than wide


@needs_shared
def test_speech_in_meetings_is_found():
    egocache.extract(SHARED / "speech", stages=["speakers"])
    true, found = {}, {}
    with (SHARED / "speech/turns.csv").open() as file:
        given_rows = [(f"{row['meeting']}.flac", row["start"], row["end"]) for row in csv.DictReader(file)]
    for flags, rows in (true, given_rows), (found, egocache.open().utterances[["clip", "start", "end"]].to_numpy()):
        for clip, start, end in rows:
            flags.setdefault(clip, np.zeros(3000, bool))[round(float(start) * 100) : round(float(end) * 100)] = True
    true, found = (np.concatenate([flags[clip] for clip in sorted(true)]) for flags in (true, found))
    assert (true & found).sum() / found.sum() >= 0.9
    assert 2 * (true & found).sum() / (true.sum() + found.sum()) >= 0.85


@pytest.fixture(scope="module")
def dialogue(tmp_path_factory):
    """Synthetic, from GRID: left speaks, then right, then someone unseen while both face the camera in silence."""
    paths = [VIDEO / f"grid_{name}.mpg" for name in ("lwbsza", "swwp2s", "brbk7n")]
    left, right = (
        [p[::2, 60:300:2] for p in pictures_at(Media(path=str(path)), range(0, 90, 2))] for path in paths[:2]
    )
    quiet_left, quiet_right = ((own[:5] + own[4::-1]) * 5 for own in (left, right))
    halves = zip(left + quiet_left[:45] * 2, quiet_right[:45] + right + quiet_right[:45], strict=True)
    pictures = [(index / 15, np.hstack(pair)) for index, pair in enumerate(halves)]
    sound = np.concatenate([np.resize(sound_of(path), 48_000) for path in paths])
    return write_video(tmp_path_factory.mktemp("dialogue") / "dialogue.mkv", pictures, [(0, sound)], rate_hz=16_000)


@needs_shared
def test_speech_goes_to_the_face_that_speaks_and_never_to_a_silent_listener(dialogue):
    tracks, utterances = detected(dialogue)
    assert tracks["face1"][1][0, 0] < tracks["face2"][1][0, 0]
    assert list(zip(utterances.speaker, utterances.start // 3, strict=True)) == [
        ("face1", 0),
        ("face2", 1),
        ("unseen", 2),
    ]


@needs_shared
def test_faces_take_the_names_of_given_speakers(dialogue, tmp_path):
    rows = [{"clip": "c", "speaker": who, "start": 3 * i + 0.5, "end": 3 * i + 2.5} for i, who in enumerate("zyx")]
    folder = write_tables(tmp_path / "tables", [{"clip": "c", "media": dialogue}], rows)
    report = egocache.extract(folder, stages=["faces"])
    cache = egocache.open()
    boxes = read_boxes(cache.store, cache.clip("c").annotations["faces"])
    assert list(cache.utterances.speaker) == ["z", "y", "x"]
    assert boxes.people == ("y", "z")
    assert boxes.at("z", np.array([10]))[0, 0] < boxes.at("y", np.array([10]))[0, 0]
    assert report.warnings == ["Clip c: no face was seen to speak as x, whose frames are masked"]


def test_a_short_reply_between_a_faces_sentences_is_not_given_to_that_face():
    """The demo's sample is synthetic, and annotated: after two sentences, its wearer speaks from 2.74 to 3.66 s."""
    (sample,) = Path(egocache.__file__).parent.glob("demo/sample/v2/clips/2db055de*.mp4")
    pictures = list(zip(np.arange(0, 180, 2) / 30, pictures_at(Media(path=str(sample)), range(0, 180, 2)), strict=True))
    _, utterances = detected(write_video("start.mkv", pictures, [(0, sound_of(sample)[:96_000])], rate_hz=16_000))
    assert list(utterances.speaker) == ["face1", "face1", "unseen", "face1", "face1"]
    assert (utterances.start[2], utterances.end[2]) == pytest.approx((2.74, 3.66), abs=0.2)


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_face_in_pixels_that_are_not_square_is_found_and_boxed_in_the_files_own(is_turned):
    picture = astronaut()[20:220:2, 130:330:2]
    narrow = np.asarray(Image.fromarray(picture).resize((40, 100)))
    pictures = [(time_s, np.rot90(narrow, -is_turned).copy()) for time_s in (0, 0.3)]
    egocache.ingest(write_video("square.mp4", [(time_s, picture.copy()) for time_s in (0, 0.3)]))
    with av.open(write_video("v.mp4", pictures)) as source, av.open("narrow.mp4", "w") as file:
        stream = file.add_stream("libx264", rate=30)
        stream.height, stream.width = pictures[0][1].shape[:2]
        stream.codec_context.sample_aspect_ratio = Fraction(5, 2) ** (-1 if is_turned else 1)
        stream.set_display_rotation(90 * is_turned)
        for frame in [*source.decode(), None]:
            file.mux(stream.encode(frame))
    egocache.extract("narrow.mp4", stages=["faces"])
    cache = egocache.open()
    found, square = (read_boxes(cache.store, clip.annotations["faces"]) for clip in cache.catalog.clips.values())
    np.testing.assert_allclose(found.xywh[0] * (2.5, 1, 2.5, 1), square.xywh[0], atol=7)
    face = take_face(Landmarks(Landmarks.Settings()), cache.clip("narrow.mp4").media, narrow, found.xywh[0])
    np.testing.assert_allclose(face.box, square.xywh[0], atol=7)  # as backbones see it


def track_lengths(views):
    """`views` gives for each sample the camera's x in a wide scene, and who stands where in it."""
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 255, (12, 60, 3), dtype=np.uint8)).resize((1200, 240))
    heads = {"a": astronaut()[60:200:4, 170:290:4], "b": astronaut()[340:480:4, 60:180:4]}
    tracker = Tracker(max_unseen_s=2)
    for index, (camera_x, people) in enumerate(views):
        picture = np.array(scene)
        for who, x in people.items():
            picture[100:135, x : x + 30] = heads[who]
        faces = [(x - camera_x + 4, 104, 22, 22, 1.0) for x in people.values() if camera_x <= x < camera_x + 290]
        tracker.add(TimedPicture(3 * index, picture[:, camera_x : camera_x + 320], 1.0), np.array(faces).reshape(-1, 5))
    return [len(track) for track in tracker.finish()]


def test_a_track_outlasts_a_short_occlusion_and_a_swing_but_not_a_new_person():
    there, hidden = [(0, {"a": 250})] * 4, [(0, {})]
    assert track_lengths(there + hidden * 10 + there) == [8]
    assert track_lengths(there + hidden * 30 + there) == [4, 4]
    assert track_lengths(there + [(x, {"a": 250}) for x in (100, 200, 300, 400, 300, 200)]) == [7]
    assert track_lengths(there + [(0, {"b": 250})] * 4) == [4, 4]
    assert track_lengths(there[:2]) == []


def synthetic_voice(steps, seed=0):
    rng = np.random.default_rng(seed)
    level_db = -30 + 3 * np.convolve(rng.normal(size=steps + 4), np.hanning(5), "valid")
    return Voice(np.ones(steps), level_db, rng.normal(size=(steps, 19)))


def turns_of(voice, lips):
    voiced = voice.voiced(0.5)
    return join(list(find_turns(voice, voiced, list(voice.runs(voiced, 0.5)), lips)), 0.5)


def test_unbroken_speech_is_split_where_the_voice_changes():
    voice = synthetic_voice(200)
    voice.cepstrum[120:] += 2
    first, second = turns_of(voice, {})
    assert first.steps.stop == second.steps.start == pytest.approx(120, abs=8)


@pytest.mark.parametrize("lag_s", [-0.05, 0.1])
def test_unbroken_speech_is_split_where_another_mouth_takes_over(lag_s):
    voice = synthetic_voice(240)
    times_s, rise = (np.arange(240) + 0.5) * STEP_S - lag_s, np.gradient(voice.level_db)
    chewing = LipMotion(times_s, np.ones(240), np.sin(times_s * 9))
    lips = {
        who: LipMotion(times_s, own * 1.0, own * rise)
        for who, own in (("a", np.arange(240) < 120), ("b", np.arange(240) >= 120))
    }
    first, second = turns_of(voice, lips | {"chewer": chewing})
    assert (first.speaker, second.speaker) == ("a", "b")
    assert second.steps.start == pytest.approx(120, abs=8)


@pytest.mark.parametrize(
    ("levels_db", "speakers", "expected"),
    [
        ([-20, -38, -22, -40], "????", "????"),
        ([-20, -26, -22, -25], "????", "????"),
        ([-20, -20, -20, -20, -20, -20, -60], "???????", "???????"),
        ([-20, -38, -22, -40], "?a?a", "wawa"),
        ([-20, -26, -22, -25], "?a??", "?a??"),
        ([-20, -50, -50, -50, -24], "?aaab", "?aaab"),
        ([-20, -38, -36], "?a?", "wa?"),
        ([-20, -38, -21], "a??", "a??"),
    ],
)
def test_the_wearer_is_unseen_and_clearly_louder_than_others(levels_db, speakers, expected):
    voice = Voice(np.ones(0), np.repeat(levels_db, 50), np.ones(0))
    turns = [Turn(who.replace("?", "unseen"), range(50 * i, 50 * i + 50), 50 * i) for i, who in enumerate(speakers)]
    assert "".join(turn.speaker for turn in mark_wearer(turns, voice, "w", 10)).replace("unseen", "?") == expected


def test_a_long_turn_is_cut_at_its_longest_pauses_and_not_within_a_word():
    voiced = np.ones(300, bool)
    voiced[20:25] = voiced[50:58] = voiced[100:107] = voiced[200:203] = False
    parts = split_long(Turn("a", range(300), 0), voiced, longest_s=2)
    assert [part.steps for part in parts] == [range(54), range(54, 103), range(103, 300)]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(4, 1200)), min_size=1, max_size=4))
def test_utterances_cover_all_speech_in_order_and_fit_whispers_window(stretches):
    is_speech = np.concatenate([np.arange(pause + speech) >= pause for pause, speech in stretches])
    voice = synthetic_voice(len(is_speech))
    voice.probability[:] = is_speech
    covered = np.zeros(len(is_speech), int)
    for span in spans_of(turns_of(voice, {})):
        assert 0 < span.end_ms - span.start_ms <= 30_000
        covered[span.start_ms // 32 : span.end_ms // 32] += 1
    assert covered.max() == covered[is_speech].min() == 1
