"""Folders, tables and annotation files as people bring them, checked against their media at ingest."""

import datetime
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import CHEAP, flat, only_features, still_boxes, write_tables, write_video

import egocache
from egocache.cache_schema.annotations import Span, Utterance
from egocache.pipeline.sources import tables
from egocache.pipeline.sources.videos import read_videos
from egocache.support.errors import InputError

RTTM = "SPEAKER v 1 0.640 1.760 <NA> <NA> ana <NA> <NA>\n"
SRT = "1\n00:00:00,640 --> 00:00:02,400\nlay white by s zero again\n"
CLIP = {"clip": "v", "media": "v.mp4"}
SPOKEN = {"clip": "v", "speaker": "a", "start": 0.64, "end": 2.4}
FACE = (113, 108, 106, 135)
NOISE = np.random.default_rng(0).normal(0, 0.1, 3 * 16_000)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Three seconds of 360 x 288, whose left half is bright."""
    folder, picture = tmp_path_factory.mktemp("recordings"), flat(20, 288, 360)
    picture[:, :180] = 220
    pictures, sounds = [(frame / 30, picture) for frame in range(90)], [(0, NOISE)]
    write_video(folder / "v.mp4", pictures, sounds, 16_000)
    write_video(folder / "world.mp4", pictures)
    write_video(folder / "audio.mp4", [], sounds, 16_000)
    return folder


@pytest.fixture
def data(recordings):
    Path("data").mkdir()
    shutil.copy(recordings / "v.mp4", "data")
    return Path("data")


def spoken(clip):
    return egocache.open().catalog.utterances[clip]


def read(folder, clips=(CLIP,), utterances=(SPOKEN,), boxes=()):
    return tables.read(write_tables(folder, clips, utterances, boxes)).clips


def keyframes(times, person="a"):
    return [still_boxes("v", 0, 0, (10 * time, *FACE[1:]), person)[0] | {"time": time} for time in times]


def test_sidecars_give_a_plain_video_its_speaker_and_words(data):
    (data / "v.rttm").write_text(RTTM)
    (data / "v.srt").write_text(SRT)
    expected = [Utterance(Span("ana", 640, 2400), "lay white by s zero again")]
    for path in data, data / "v.mp4", data / "v.rttm":
        assert not egocache.ingest(path).dropped
        assert spoken("v.mp4") == expected
    assert read(data, utterances=[])[0].utterances == expected
    (data / "v.rttm").rename(data / "turns.rttm")
    assert read(data, [CLIP | {"annotations": "turns.rttm; v.srt"}], [])[0].utterances == expected
    with pytest.raises(InputError, match="has utterances in both"):
        read(data, [CLIP | {"annotations": "turns.rttm"}])


def test_subtitles_that_name_nobody_are_read_and_leave_speakers_to_detection(data):
    (data / "v.srt").write_text(SRT)
    (clip,) = read_videos(data).clips
    assert clip.utterances == [Utterance(Span("-1", 640, 2400), "lay white by s zero again")]
    assert clip.detectable == read(data, utterances=[])[0].detectable == ("faces", "spans")
    assert read_videos(data, needs_speakers=True).clips[0].utterances == []
    (data / "v.srt").write_text(SRT.replace("lay", "Ana: lay"))
    assert read_videos(data).clips[0].detectable == ("faces",)


def test_an_edited_or_new_sidecar_is_noticed(data):
    egocache.ingest(data)
    for text in RTTM, RTTM.replace("ana", "bo"):
        (data / "v.rttm").write_text(text)
        with pytest.raises(InputError, match=r"v\.rttm"):
            egocache.export("out")
        egocache.ingest(data)


def test_what_predict_wrote_is_not_an_annotation(data):
    (data / "v.vtt").write_text("WEBVTT\n\n00:00:00.640 --> 00:00:02.400\nface1, not to the wearer (0.31): Hi\n")
    (data / "v.csv").write_text("start,end,speaker,by_wearer,to_wearer,score,face_share,text\n")
    assert list(egocache.ingest(data).dropped) == ["subtitles that show predict's scores or a camera's readings"]
    assert spoken("v.mp4") == []


def test_every_file_of_a_camera_card_is_read_or_named(data):
    unread = ["GL010001.LRV", "aria.vrs", "other.eaf", "v.ass", "room.wav", "labels.csv", "broken.MOV"]
    for name in "VID_001.insv", "GS010002.360":
        shutil.copy(data / "v.mp4", data / name)
    for name in [*unread, "GX010001.THM", "gaze.csv"]:
        (data / name).write_text("speaker" if name == "labels.csv" else "x")
    report = egocache.ingest(data)
    assert sorted(report.videos.values()) == ["GS010002.360", "VID_001.insv", "v.mp4"]
    assert sum(report.dropped.values()) == len(unread)
    assert all(name in report.describe() for name in unread)


def test_linked_subfolders_are_followed_once(data):
    Path("all").mkdir()
    Path("all/day1").symlink_to(data.resolve())
    (data / "loop").symlink_to(Path("all").resolve())
    assert list(egocache.ingest("all").videos.values()) == ["v.mp4"]


def test_separate_sound_is_paired_by_the_audio_column(recordings):
    folder = Path(shutil.copytree(recordings, "pupil", ignore=lambda *_: ["v.mp4"]))
    with pytest.raises(InputError, match=r"`audio` column(?s:.*)world,world.mp4,audio.mp4"):
        egocache.ingest(folder)
    clip = {"clip": "v", "media": "world.mp4", "audio": "audio.mp4", "audio_offset": "1,5"}
    write_tables(folder, [clip], [SPOKEN | {"start": 0, "end": 3}])
    assert not egocache.ingest(folder).dropped
    egocache.extract(stages=CHEAP[:1])
    features = only_features("cache", "loudness")
    assert not features.present[features.times < 1.4].any()
    assert features.present[features.times > 1.6].all()


def test_the_rotate_column_and_option_turn_the_picture(data):
    below = still_boxes("v", 0, 3, (120, 300, 20, 20))  # outside the picture as it is stored
    with pytest.raises(InputError, match="another resolution or rotation"):
        read(data, boxes=below)
    brightness = []
    for degrees in 90, -90:
        egocache.extract(write_tables(data, [CLIP | {"rotate": degrees}], [SPOKEN], below), stages=CHEAP[1:2])
        brightness.append(only_features("cache", "colour").values.mean())
    assert brightness[1] > 5 * brightness[0]  # anticlockwise, the bright left half goes to the bottom
    egocache.ingest(data / "v.mp4", rotate=270, cache="plain")
    assert egocache.open("plain").clip("v.mp4").media.rotation_deg == 270


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"rotate": "45"}, "rotate is '45'"),
        ({"audio_track": "0"}, "audio_track is '0'"),
        ({"audio": "v.mp4", "audio_offset": "soon"}, "audio_offset is 'soon'"),
        ({"audio_offset": "2"}, "audio is empty"),
        ({"box_units": "cm"}, "box_units is 'cm'"),
    ],
)
def test_faults_in_the_media_columns_are_named(data, cells, message):
    with pytest.raises(InputError, match=f"clips.csv, row 2: .*{message}"):
        read(data, [CLIP | cells])


def test_the_media_columns_and_unrelated_ones(data):
    cells = {"audio": "v.mp4", "audio_offset": "-1.5", "audio_track": "All", "annotator": "x", "rate": "30"}
    media = read(data, [CLIP | cells])[0].media
    assert (media.sound.offset_s, media.sound_tracks) == (1.5, (1,))


@pytest.mark.parametrize(("start", "end"), [(640, 2400), (0, 2400), ("01:00:00.640", "01:00:02.400"), (5, 6)])
def test_times_past_the_end_are_refused(data, start, end):
    with pytest.raises(InputError, match=r"utterances\.csv, clip 'v': .* past the end of .*v\.mp4.*milliseconds"):
        egocache.ingest(write_tables(data, [CLIP], [SPOKEN | {"start": start, "end": end}]))
    assert not Path("cache").exists()


def test_sidecars_and_boxes_past_the_end_are_refused_too(data):
    (data / "v.rttm").write_text(RTTM.replace("0.640", "640"))
    with pytest.raises(InputError, match=r"v\.rttm, clip 'v.mp4': .* past the end"):
        egocache.ingest(data)
    with pytest.raises(InputError, match=r"boxes\.csv, clip 'v': the box at 89.0 s lies past the end"):
        read(data, boxes=[still_boxes("v", 0, 0, FACE)[0] | {"time": frame} for frame in range(90)])


def test_annotations_may_overrun_the_recording_a_little(data):
    boxes = still_boxes("v", 0, 4, (-30, 200, 106, 135)) + still_boxes("v", 0, 0.5, (400, 0, 50, 50), "b")
    (clip,) = read(data, utterances=[SPOKEN | {"end": 4}], boxes=boxes)
    assert len(clip.faces) == len(boxes)


@pytest.mark.parametrize("times", [("00:00:00.640", "00:00:02.400"), ("0:00,64", "0:02,4")])
def test_clock_times(data, times):
    assert read(data, utterances=[SPOKEN | {"start": times[0], "end": times[1]}])[0].utterances[0].span[1:] == (
        640,
        2400,
    )


@pytest.mark.parametrize(("units", "whole"), [("percent", (100, 100)), ("shares", (1, 1)), ("1920x1080", (1920, 1080))])
def test_boxes_in_other_units_are_refused_until_declared(data, units, whole):
    boxes = still_boxes("v", 0, 3, np.multiply(FACE, np.tile(np.divide(whole, (360, 288)), 2)))
    with pytest.raises(InputError, match=f"360x288.*`box_units` with .*`{units}`"):
        read(data, boxes=boxes)
    np.testing.assert_allclose(read(data, [CLIP | {"box_units": units}], boxes=boxes)[0].faces.xywh[0], FACE)


def test_whole_numbers_in_the_corner_are_taken_for_percent_only_in_a_large_picture(data):
    boxes = still_boxes("v", 0, 1, (16, 8, 24, 24)) + still_boxes("v", 0, 1, (50, 9, 30, 30), "b")
    assert read(data, boxes=boxes)[0].faces.xywh[0].tolist() == [16, 8, 24, 24]
    write_video(data / "v.mp4", [(0, flat(20, 720, 1280)), (3, flat(20, 720, 1280))])
    with pytest.raises(InputError, match="probably in percent"):
        read(data, boxes=boxes)


def test_keyframes_are_interpolated_except_across_a_missing_one(tmp_path):
    faces = read(tmp_path, [{"clip": "v"}], boxes=keyframes([0, 1, 2, 3, 5, 6]))[0].faces
    frames = np.arange(181)
    expected = np.where((frames > 90) & (frames < 150), np.nan, frames / 3)
    np.testing.assert_allclose(faces.at("a", frames)[:, 0], expected, atol=0.02)


def test_every_frame_between_keyframes_has_features(data):
    boxes = [still_boxes("v", 0, 0, FACE)[0] | {"time": time} for time in range(4)]
    egocache.extract(write_tables(data, [CLIP], [SPOKEN], boxes), stages=CHEAP[1:2])
    assert only_features("cache", "colour").present.tolist() == [True] * 53


def test_a_dense_table_is_left_as_it_is(tmp_path):
    boxes = keyframes([*np.arange(0, 2, 0.1), *np.arange(2.6, 4, 0.1)]) + keyframes([0, 0.7, 2, 2.9], "b")
    assert len(read(tmp_path, [{"clip": "v"}], boxes=boxes)[0].faces) == len(boxes)


@pytest.mark.parametrize(
    ("clips", "speakers", "person", "message"),
    [
        ([{}, {"clip": "V"}], ["a"], "a", "the clips 'V' and 'v' differ only in case"),
        ([{"group": "g0"}, {"clip": "w", "group": "G0"}], ["a"], "a", "the groups 'G0' and 'g0'"),
        ([{}], ["BO", "bo"], "bo", "clip 'v': the people 'BO' and 'bo'"),
        ([{"wearer": "a"}], ["A", "B"], "B", "the people 'A' and 'a'"),
        ([{}], ["ana"], "Ana", "the people 'Ana' and 'ana'"),
        ([{"group": "g"}, {"clip": "w", "group": "g", "wearer": "A"}], ["a"], "a", "group 'g': the people"),
        ([{"wearer": "1"}], ["01", "02"], "02", "the wearer '1' never speaks, but '01' does"),
        ([{}], ["P_1"], "p1", "the person with boxes 'p1' never speaks, but 'P_1' does"),
    ],
)
def test_ambiguous_ids_are_refused_by_name(tmp_path, clips, speakers, person, message):
    clips = [{"clip": "v", "group": "", "wearer": ""} | clip for clip in clips]
    with pytest.raises(InputError, match=message):
        read(tmp_path, clips, [SPOKEN | {"speaker": speaker} for speaker in speakers], keyframes([0], person))


def test_similar_ids_that_are_not_ambiguous_pass(tmp_path):
    clips = [{"clip": "v", "wearer": "1"}, {"clip": "w", "wearer": "A"}]
    assert len(read(tmp_path, clips, [SPOKEN | {"speaker": speaker} for speaker in ("a", "-1", "10")])) == 2


def test_a_speaker_called_wearer_is_the_wearer_unless_another_is_named(tmp_path):
    clips = [{"clip": "v", "wearer": ""}, {"clip": "w", "wearer": "me"}]
    found = read(tmp_path, clips, [SPOKEN | {"clip": clip, "speaker": "wearer", "label": 1} for clip in "vw"])
    assert [(clip.wearer, clip.utterances[0].label) for clip in found] == [("wearer", None), ("me", 1)]


def write_workbook(path, merged=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(path)


HEADER = ["Clip", "Speaker", "Start", "End", "Text", "Label"]
ROWS = [
    ["Study 4"],
    [],
    HEADER,
    [7, "a", 1.234, datetime.time(0, 0, 2, 400_000), 42, True],
    [None, 2, "0:03", datetime.timedelta(seconds=64.5), None, 0],
]


def test_workbooks_read_as_csv_files_do(tmp_path):
    expected = [Utterance(Span("a", 1234, 2400), "42", 1), Utterance(Span("2", 3000, 64500), "", 0)]
    write_workbook("clips.xlsx", "A4:A5", Clips=[["clip"], [7]], Utterances=ROWS)
    assert tables.read(tmp_path).clips[0].utterances == expected
    write_workbook("clips.xlsx", Tabelle1=[["clip"], [7]])
    write_workbook("Utterances.XLSX", "A4:A5", Notes=[["Coded in May"]], Tabelle1=ROWS)
    assert tables.read(Path("Utterances.XLSX")).clips[0].utterances == expected


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"a": [HEADER], "b": [HEADER]}, "has the sheets 'a', 'b'"),
        ({"a": [[], HEADER, ["v", "a", 0, 1, "", "#N/A"]]}, "row 3: label is '#N/A'"),
        ({"a": [HEADER, ["v", "a", 0, datetime.date(2020, 1, 2)]]}, "row 2: end is '2020-01-02"),
    ],
)
def test_faults_in_a_workbook_are_named(tmp_path, sheets, message):
    write_workbook("utterances.xlsx", **sheets)
    with pytest.raises(InputError, match=message):
        read(tmp_path, utterances=[])


def test_a_newer_workbook_never_gives_way_to_an_older_csv_file(tmp_path):
    read(tmp_path)
    os.utime("utterances.csv", (0, 0))
    write_workbook("utterances.xlsx", a=[HEADER, list(SPOKEN.values())])
    tables.read(tmp_path)
    write_workbook("utterances.xlsx", a=[HEADER, [*SPOKEN.values(), "", 1]])
    with pytest.raises(InputError, match=r"utterances\.xlsx is newer than utterances\.csv, and differs"):
        tables.read(tmp_path)
