"""Plain videos from ingest through detection to labelled tables."""

import csv
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ego4d_files import clip, media_path, talk, write_download
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from skimage.data import astronaut
from support import CHEAP, CHEAP_INPUTS, SHARED, flat, needs_shared, snapshot, still_boxes, write_tables, write_video

import egocache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Media
from egocache.cache_schema.store import Store
from egocache.pipeline.media.audio import whole_sound
from egocache.pipeline.sources.ingest import ingest
from egocache.pipeline.sources.spreadsheet import Columns, read_sheet
from egocache.support.errors import InputError
from egocache.support.files import write_csv

LOUDNESS = CHEAP[:1]
DETECTION = 3  # entries of a plain video: faces, voice and speakers


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Synthetic: a still photograph of a face, with two different stretches of the demo's speech."""
    folder, samples = tmp_path_factory.mktemp("videos"), Path(egocache.__file__).parent / "demo/sample/v2/clips"
    pictures = [(second, astronaut()[20:220:2, 130:330:2].copy()) for second in (0, 3, 6)]
    return [
        write_video(folder / sample.name, pictures, [(0, sound.waveform)], rate_hz=16_000)
        for sample in sorted(samples.glob("*.mp4"))[:2]
        for sound in [next(whole_sound(Media(path=str(sample)), 6 * 16_000))]
    ]


@pytest.fixture
def video(recordings):
    return Path(shutil.copy(recordings[0], "talk.mp4"))


def spans(cache="cache"):
    return list(egocache.open(cache).utterances[["speaker", "start", "end"]].itertuples(index=False, name=None))


def faces(clip_id="talk.mp4"):
    cache = egocache.open()
    return read_boxes(cache.store, cache.clip(clip_id).annotations["faces"])


def edit(path, change):
    """As a spreadsheet in a European locale would save it."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | change(index) for index, row in enumerate(csv.DictReader(file))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def test_a_video_is_detected_once_and_a_still_face_is_not_the_speaker(video):
    report = egocache.extract(video, stages=CHEAP)
    assert (report.computed, report.failed) == (DETECTION + 3, 0)
    assert faces().people == ("face1",)
    assert {speaker for speaker, *_ in spans()} == {"unseen"}
    before = snapshot("cache")
    assert egocache.ingest(video).utterances == len(spans()) > 0
    egocache.gc(delete=True, old_recipes=True)
    assert egocache.extract(video, stages=CHEAP).computed == 0
    assert snapshot("cache") == before


def test_detection_settings_apply_last_and_are_checked(video):
    egocache.extract(video, stages=LOUDNESS)
    before = spans()
    egocache.extract(stages=LOUDNESS, settings={"faces.min_size_px": "90", "speakers.max_pause_s": "0"})
    assert not len(faces())
    assert spans() != before
    assert egocache.extract(stages=LOUDNESS).computed == 0
    assert egocache.extract(stages=["speakers"]).computed == 0  # naming the stage goes back to its defaults
    assert (spans(), faces().people) == (before, ("face1",))
    with pytest.raises(InputError, match="Did you mean 'min_size_px'"):
        egocache.extract(stages=LOUDNESS, settings={"faces.min_size": 3})


def test_a_replaced_video_is_detected_again_and_never_keeps_the_old_speech(video, recordings):
    egocache.extract(video, stages=LOUDNESS)
    before = spans()
    shutil.copy(recordings[1], video)
    with pytest.raises(InputError, match=r"detection is not done .*--stage speakers@"):  # with its settings
        egocache.export("tables")
    assert egocache.extract(stages=LOUDNESS).computed == DETECTION + 1
    assert spans() not in (before, [])
    video.write_bytes(b"no longer a video")
    report = egocache.extract(stages=LOUDNESS)
    assert (report.computed, report.failed) == (0, DETECTION)
    assert (spans(), len(faces())) == ([], 0)


def test_videos_of_one_name_coexist_and_keep_their_clips_when_moved(recordings):
    for folder, recording in zip("ab", recordings, strict=True):
        Path("all", folder).mkdir(parents=True)
        shutil.copy(recording, f"all/{folder}/0001.MP4")
    ids = [*egocache.ingest("all/a/0001.MP4").videos.values(), *egocache.ingest("all/b").videos.values()]
    assert ids[0] == "0001.MP4" != ids[1]
    Path("all").rename("moved")
    assert list(egocache.ingest("moved").videos.values()) == ids == sorted(egocache.open().catalog.clips)
    Path("moved/a/0001.MP4").unlink()
    assert egocache.ingest("moved").removed_clips == 1


def test_a_damaged_file_is_refused_by_name_and_left_out_of_a_folder(video):
    Path("broken.mov").write_text("not a video")
    with pytest.raises(InputError, match=r"broken\.mov is damaged"):
        egocache.ingest(video, "broken.mov")
    assert not Path("cache").exists()
    report = egocache.ingest(".")
    assert (report.clips, report.dropped) == (1, {"files that cannot be used": 1})


def test_ego4d_geometry_is_another_clip_that_shares_the_detection(video):
    egocache.extract(video, stages=["speakers"])
    (other,) = ingest(Store("cache"), [video], replace=False, box_only=True).videos.values()
    assert egocache.extract(stages=["speakers"]).computed == 0
    cache = egocache.open()
    assert [cache.clip(name).media.box_only for name in ("talk.mp4", other)] == [False, True]
    assert cache.clip(other).annotations == cache.clip("talk.mp4").annotations


def test_given_utterances_win_and_faces_are_sought_only_for_a_face_stage(video, tmp_path):
    write_tables(tmp_path, [{"clip": "c", "media": video}], [{"clip": "c", "speaker": "face1", "start": 1, "end": 2}])
    assert egocache.extract(tmp_path, stages=LOUDNESS).computed == 1
    egocache.extract(stages=CHEAP)
    assert spans() == [("face1", 1, 2)]
    assert faces("c").people == ("other-face1",)  # its mouth is still, and its usual name is taken
    egocache.ingest(tmp_path)
    assert len(faces("c"))


def test_given_boxes_win_and_speech_is_still_found(video, tmp_path):
    write_tables(tmp_path, [{"clip": "c", "media": video}], [], still_boxes("c", 0, 1, person="ann"))
    assert egocache.extract(tmp_path, stages=CHEAP).failed == 0
    assert faces("c").people == ("ann",)
    assert "faces" not in egocache.open().stages
    assert spans()


def test_subtitles_that_name_nobody_keep_their_words_and_get_the_detected_speakers(video, recordings):
    def words_and_speakers():
        return [(text, span.speaker) for span, text, _ in egocache.open().catalog.utterances["talk.mp4"]]

    subtitles = "1\n00:00:00,000 --> 00:00:00,001\nHm\n\n2\n00:00:00,100 --> 00:00:05,900\nHello\n"
    Path("talk.srt").write_text(subtitles)
    assert egocache.extract(video, stages=CHEAP).failed == 0
    assert (spans(), faces().people) == ([("-1", 0, 0.001), ("unseen", 0.1, 5.9)], ("face1",))
    egocache.ingest(video)
    assert words_and_speakers() == [("Hm", "-1"), ("Hello", "unseen")]
    assert not egocache.verify(recompute=1).damaged
    assert egocache.export("tables").utterances == 2
    egocache.export("out.h5")
    assert not egocache.report().remarks
    Path("talk.srt").write_text(subtitles.replace("Hello", "Bye"))
    assert egocache.extract(video, stages=CHEAP).computed == 0
    assert words_and_speakers()[1] == ("Bye", "unseen")
    shutil.copy(recordings[1], video)
    egocache.extract(stages=LOUDNESS)
    assert words_and_speakers()[1] == ("Bye", "unseen")
    Path("talk.srt").unlink()
    egocache.extract(video, stages=LOUDNESS)
    assert set(words_and_speakers()) == {("", "unseen")}


def test_ego4d_clips_are_never_detected(video, tmp_path):
    download = write_download(tmp_path / "ego4d", train=[clip("a", talking=[talk("1", 0, 1, "0")]), clip("b")])
    for name in "ab":
        media_path(download, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(video, media_path(download, name))
    egocache.extract(download, stages=[*CHEAP, "speakers", "faces"])
    assert egocache.open().stages == ["colour", "grey", "loudness"]


def test_a_dry_run_foresees_the_entries_and_writes_nothing(video):
    estimate = egocache.dry_run(video, stages=CHEAP)
    assert not Path("cache").exists()
    report = egocache.extract(video, stages=CHEAP)
    assert sorted(stage.recipe for stage in estimate.stages) == sorted(report.recipes)
    assert estimate.to_compute == report.computed
    assert egocache.dry_run(video, stages=CHEAP).to_compute == 0


def test_labelled_tables_train_without_computing_anything_again(recordings):
    videos = [shutil.copy(path, name) for path, name in zip(recordings, ["=1+1.mp4", "-é.mp4"], strict=True)]
    egocache.ingest(*videos)
    egocache.extract(stages=CHEAP, settings={"speakers.max_pause_s": 0})
    before, annotations = snapshot("cache"), [clip.annotations for clip in egocache.open().catalog.clips.values()]
    with pytest.raises(InputError, match="Name a folder"):
        egocache.export("labels.csv")
    assert egocache.export("tables").utterances == len(spans())
    assert Path("tables/clips.csv").read_text().count("\n'") == 2
    edit(Path("tables/utterances.csv"), lambda index: {"label": index % 2})
    labelled = Path("tables/utterances.csv").read_bytes()
    with pytest.raises(InputError, match="may hold labels"):
        egocache.export("tables")
    assert Path("tables/utterances.csv").read_bytes() == labelled

    assert egocache.extract("tables", stages=CHEAP).computed == 0
    assert egocache.ingest(*videos).labelled == {"train": len(spans())}
    assert [clip.annotations for clip in egocache.open().catalog.clips.values()] == annotations
    assert snapshot("cache") == before
    assert Path(egocache.train_head("egoadapt", settings=CHEAP_INPUTS | {"epochs": 1}).run).is_dir()


def test_a_capital_letter_does_not_make_the_wearer_someone_else(tmp_path):
    spoken = [{"clip": "c", "speaker": "Wearer", "start": 0, "end": 1, "label": 0}]
    with pytest.raises(InputError, match="row 2: speaker is 'Wearer'"):
        egocache.ingest(write_tables(tmp_path, [{"clip": "c", "wearer": "wearer"}], spoken))


def test_a_new_video_beside_tables_is_counted(video):
    shutil.copy(video, "new.mp4")
    report = egocache.ingest(write_tables(Path(), [{"clip": "c", "media": video}], []))
    assert report.dropped == {"videos beside clips.csv that it does not list": 1}


def test_a_report_asks_no_detection_of_annotated_clips_and_flags_a_replaced_video(video, cache, recordings):
    egocache.extract(video, stages=["speakers"], cache=cache)
    assert not egocache.report(cache=cache).remarks
    page = Path("report.html").read_text()
    assert page.count("1/1 <progress") == DETECTION
    assert page.count("Absent:") == len(CHEAP)  # of the new video
    shutil.copy(recordings[1], video)
    assert "its video was replaced" in egocache.report(cache=cache).describe()


def test_labels_never_go_unread_or_missing_without_a_word(tmp_path, caplog):
    write_video("v.mp4", [(0, flat(90))])
    clips, spoken = [{"clip": "c", "media": "../v.mp4"}], {"clip": "c", "speaker": "a", "start": 0, "end": 1}
    labelled, blank = (write_tables(tmp_path / n, clips, [spoken | {"label": n[1:]}]) for n in ("a1", "b"))
    egocache.ingest(labelled)
    egocache.ingest(labelled)
    assert not caplog.messages
    egocache.ingest(blank)
    assert f"1 labels from {labelled} are replaced by none" in caplog.text

    copy = Path(shutil.copy(labelled / "utterances.csv", blank / "Utterances (1).csv"))
    os.utime(blank / "utterances.csv", (0, 0))
    with pytest.raises(InputError, match=r"would not be read\. Name it"):
        egocache.ingest(copy)
    egocache.ingest(blank)
    assert "is newer than utterances.csv, and is not read" in caplog.text
    (blank / "utterances.csv").unlink()
    with pytest.raises(InputError, match=r"\(1\)\.csv would not be read"):
        egocache.ingest(blank)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("'=+-@1a ,\"", max_size=4).map(str.strip), min_size=1, max_size=5))
def test_text_is_never_a_formula_and_reads_back_exactly(texts):
    write_csv(Path("t.csv"), ["id", "text"], enumerate(texts))
    with Path("t.csv").open() as file:
        assert not any(row["text"].startswith(tuple("=+-@")) for row in csv.DictReader(file))
    assert list(read_sheet(Path("t.csv"), Columns(("id", "text"), {}), Counter()).rows["text"]) == texts


@needs_shared
def test_every_container_is_an_ordinary_result():
    quick = {"faces.min_size_px": 150, "faces.frame_stride": 6}
    report = egocache.extract(SHARED / "containers", stages=CHEAP, settings=quick)
    assert (report.computed, report.failed) == (11 * (DETECTION + 3), 0)
    assert {
        "Clip audio_only.mp4: it has no picture, so no faces",
        "Clip face_2997_no_audio.mp4: it has no sound, so no speech",
        "Clip video_starts_1s_after_audio.mp4: no face was found",
        "Clip video_starts_1s_after_audio.mp4: no speech was found",
    } <= set(report.warnings)
    assert not any("cut short" in warning for warning in report.warnings)
    for name in "face_2997_no_audio.mp4", "face_ac3_late_start.mkv":
        assert faces(name).people == ("face1",)
        assert np.ptp(faces(name).time_ms) >= 600


@needs_shared
def test_a_file_that_was_cut_short_says_so():
    Path("cut.mp4").write_bytes((SHARED / "video/hikers_passing.mp4").read_bytes()[:100_000])
    report = egocache.extract("cut.mp4", stages=["faces"], settings={"faces.min_size_px": 200})
    assert any("of a stated 17.4 s" in warning for warning in report.warnings), report


def test_a_heads_optional_inputs_that_need_media_are_left_out_where_there_is_none(tmp_path):
    write_tables(tmp_path, [{"clip": "c"}], [{"clip": "c", "speaker": "a", "start": 0, "end": 1}])
    assert egocache.extract(tmp_path, needed_by="social", settings={"text": "none"}).recipes == []
    with pytest.raises(InputError, match="needs media"):
        egocache.extract(needed_by="social", settings={"text": "none", "audio": LOUDNESS[0]})
