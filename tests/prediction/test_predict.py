import csv
import json
import shutil
from pathlib import Path

import av
import fabricated
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.data import astronaut
from support import CHEAP_INPUTS, SHARED, flat, needs_shared, still_boxes, write_tables, write_video
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.cache_schema.clip import Media
from egocache.cache_schema.upkeep import garbage
from egocache.demo import SAMPLE
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.media.video import pictures_at
from egocache.prediction.verdicts import clock
from egocache.support.digests import stamp_of
from egocache.support.errors import InputError

SMALL = {**CHEAP_INPUTS, "width": 16, "cross_layers": 1, "epochs": 2, "learning_rate": 0.01}
TALK = min(SAMPLE.glob("v2/clips/*.mp4"))


@pytest.fixture(scope="module")
def run(_learnable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    cache = shutil.copytree(_learnable, folder / "cache")
    return Path(egocache.train_head("egoadapt", out=folder / "run", settings=SMALL, cache=cache).run)


@pytest.fixture(autouse=True)
def _own_user_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(garbage, "user_cache_path", lambda name: tmp_path / "user-cache")


def video_of(clip):
    return egocache.open().clip(clip).media.path


def test_scores_are_those_of_evaluate_and_a_training_video_is_flagged(run, learnable):
    egocache.evaluate(run, predictions="expected.csv")
    expected = pd.read_csv("expected.csv").query("id.str.startswith('clip8:')")
    result = egocache.predict(run, video_of("clip8"), cache=learnable)
    np.testing.assert_allclose(pd.read_csv("clip8.csv").query("speaker == 'a'").score, expected.score, atol=1e-5)
    assert not result.warnings
    assert "was fitted on this video" in egocache.predict(run, video_of("clip0"), cache=learnable).warnings[0]


def test_a_plain_video_is_scored_in_a_cache_of_its_own_and_only_once(run, learnable, monkeypatch):
    monkeypatch.setenv("EGOCACHE_CACHE", str(learnable))
    before = stamp_of(learnable)
    first = egocache.predict(run, TALK)
    assert any(verdict.face_share and 0 < verdict.score < 1 for verdict in first.utterances)
    assert stamp_of(learnable) == before

    entries = {path: path.stat().st_mtime_ns for path in Path(first.cache).glob("features/*/*/*/zarr.json")}
    assert egocache.predict(run, TALK) == first
    assert entries == {path: path.stat().st_mtime_ns for path in Path(first.cache).glob("features/*/*/*/zarr.json")}


def test_detection_settings_last_for_one_command(run):
    video = write_video("v.mp4", [(time_s, astronaut()) for time_s in (0, 0.5)])
    for _ in "computed", "reused":
        assert "no face" in " ".join(egocache.predict(run, video, settings={"faces.min_size_px": 400}).warnings)
    assert "no face" not in " ".join(egocache.predict(run, video).warnings)


def test_faces_are_cropped_as_in_training(run):
    seen = shutil.copytree(run, Path("run")) / "seen.json"
    video = write_video("v.mp4", [(0, flat(90))])
    for box_only in True, False:
        seen.write_text(json.dumps(json.loads(seen.read_text()) | {"box_only": [box_only]}))
        (clip,) = egocache.open(egocache.predict("run", video, cache=str(box_only)).cache).catalog.clips.values()
        assert clip.media.box_only == box_only


@pytest.fixture
def annotated(tmp_path):
    """A video whose picture starts late and flashes at 1 s, when its sound, after a dropout, has a click."""
    pictures = [(frame / 30, flat(255 if frame == 30 else 40, 120, 160)) for frame in range(9, 45)]
    click = np.r_[np.zeros(9600), np.full(96, 0.8), np.zeros(9600)]
    video = write_video(tmp_path / "data/v.mkv", pictures, [(0, np.zeros(9600)), (0.8, click)])
    utterances = [
        {"clip": "c", "speaker": "me", "start": 0, "end": 0.4, "text": "=1+1"},
        {"clip": "c", "speaker": "<b>", "start": 0.5, "end": 0.9, "text": "a -->\n\n<i>b & é"},
    ]
    clips = [{"clip": "c", "media": "v.mkv", "wearer": "me"}]
    egocache.ingest(write_tables(video.parent, clips, utterances, still_boxes("c", 0, 1.5, (40, 40, 50, 50), "<b>")))
    return video


def test_the_files_agree_and_text_stays_text(run, annotated):
    wearer, other = egocache.predict(run, annotated, out="out/talk", cache="cache").utterances
    assert (wearer.by_wearer, wearer.score, wearer.to_wearer) == (True, None, None)
    assert (other.to_wearer, other.face_share) == (other.score >= 0.5, 1)

    assert json.loads(Path("out/talk.json").read_text())["utterances"] == [vars(wearer), vars(other)]
    with Path("out/talk.csv").open(newline="", encoding="utf-8") as file:
        assert [(r["score"], r["text"]) for r in csv.DictReader(file)] == [
            ("", "'=1+1"),
            (str(other.score), other.text),
        ]
    with av.open("out/talk.vtt") as file:
        cues = [(packet.pts, packet.duration, bytes(packet).decode()) for packet in file.demux() if packet.size]
    assert cues[0] == (0, 400, "The wearer: =1+1")
    assert cues[1][:2] == (500, 400)
    assert cues[1][2].startswith("&lt;b&gt;, ")
    assert cues[1][2].endswith(f"({other.score:.2f}): a --&gt; &lt;i&gt;b &amp; é")


def test_the_rendering_marks_the_speaker_and_keeps_sound_and_picture_in_step(run, annotated):
    egocache.predict(run, annotated, render="out.mp4", cache="cache")
    pictures = list(pictures_at(Media(path="out.mp4"), range(45)))
    assert pictures[0].shape == (480, 640, 3)
    assert np.argmax([picture[:40].mean() for picture in pictures]) == 30
    (sound,) = whole_sound(Media(path="out.mp4"), 10 * 16000)
    assert np.argmax(sound.waveform) / 16000 == pytest.approx(1, abs=0.005)

    speaking, silent = (pictures[frame][260, 161].astype(int) for frame in (20, 40))  # the box's left edge
    assert np.ptp(speaking) > 100
    assert np.ptp(silent) < 30 < 180 < silent.min()
    egocache.predict(run, annotated, render="out.mp4", cache="cache")  # ours may be replaced
    assert egocache.ingest(".").dropped["videos that predict rendered"] == 1


@pytest.mark.parametrize(
    ("name", "options"), [("v.vtt", {}), ("v.mp4", {"render": "v.mp4"}), ("w.mp4", {"render": "w.mp4"})]
)
def test_a_users_files_are_never_replaced(run, name, options):
    video = write_video("v.mp4", [(0, flat(90))])
    if not Path(name).exists():
        shutil.copy(video, name)
    before = stamp_of(Path(name))
    with pytest.raises(InputError, match="is not replaced"):
        egocache.predict(run, video, **options)
    assert stamp_of(Path(name)) == before


@pytest.mark.parametrize("name", ["v.csv", "v.vtt"])
def test_results_that_were_edited_are_not_replaced(run, name):
    video = write_video("v.mp4", [(0, flat(90))])
    egocache.predict(run, video)
    Path(name).write_text(edited := Path(name).read_text().strip() + ",label\n")
    with pytest.raises(InputError, match="is not replaced"):
        egocache.predict(run, video)
    assert Path(name).read_text() == edited


@pytest.mark.parametrize("second", ["001/world.mp4", "000/world.mp4"])
def test_another_video_of_the_same_name_does_not_replace_the_firsts_results(run, second):
    egocache.predict(run, write_video("000/world.mp4", [(0, flat(90))]))
    before = Path("world.json").read_bytes()
    with pytest.raises(InputError, match="another name for --out"):
        egocache.predict(run, write_video(second, [(0, flat(200))]))
    assert Path("world.json").read_bytes() == before
    assert egocache.predict(run, second, out="second/").files[0] == "second/world.csv"


def test_what_predict_keeps_is_private_even_if_it_was_not(run):
    garbage.predictions_root().mkdir(parents=True, mode=0o755)
    kept = Path(egocache.predict(run, write_video("v.mp4", [(0, flat(90))])).cache)
    assert [folder.stat().st_mode & 0o077 for folder in (kept, kept.parent)] == [0, 0]


def test_speech_is_detected_for_a_run_that_reads_only_turn_taking():
    egocache.train_head(
        "social", out="run", settings={"epochs": 1}, cache=fabricated.build(Path.cwd(), ["train"] * 3, stages=())
    )
    assert any(verdict.score for verdict in egocache.predict("run", TALK).utterances)
    assert egocache.extract(TALK, needed_by="run", cache="other").computed
    assert len(egocache.open("other").utterances)


def test_a_run_that_takes_the_datasets_words_says_when_there_are_none(learnable):
    settings = {"roberta.model": str(write_tiny_roberta(Path("tiny"))), "transcript.source": "dataset"}
    egocache.extract(stages=["roberta"], settings=settings)
    egocache.train_head("social", out="run", settings={"epochs": 1, "audio": "loudness"})
    (warning,) = egocache.predict("run", video_of("clip8"), cache=learnable).warnings[-1:]
    assert "scored this video without any" in warning


def test_a_table_is_no_video(run, annotated):
    with pytest.raises(InputError, match="is not a video"):
        egocache.predict(run, annotated.with_name("clips.csv"))


@needs_shared
@pytest.mark.parametrize("video", sorted((SHARED / "containers").glob("*")), ids=lambda path: path.name)
def test_awkward_containers_give_an_ordinary_result(run, video):
    result = egocache.predict(run, video)
    assert len(pd.read_csv(f"{video.stem}.csv")) == len(result.utterances)
    if "no_audio" in video.name:
        assert "no sound" in " ".join(result.warnings)
        assert "no speech to score" in result.describe()


@given(st.integers(0, 24 * 3600_000))
def test_cue_times_are_exact(ms):
    assert pd.Timedelta(clock(ms / 1000)) == pd.Timedelta(milliseconds=ms)
    assert len(clock(ms / 1000)) == 12
