import shutil
from pathlib import Path

import pytest
from ego4d_files import box, clip, person, talk, track, write_annotations, write_download, write_prepared

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.ego4d import download as ego4d
from egocache.pipeline.sources.ego4d import prepared
from egocache.support.errors import InputError

TALKER = clip("c", persons=[person("1", track([box(0), box(3)]))], talking=[talk("1", 0, 1, "0")])


@pytest.mark.parametrize("part", [".", "data"])
@pytest.mark.parametrize("lists", [("train.list", "val.list", "test.list"), ("train.txt", "valid.txt", "test.txt")])
def test_clips_come_from_the_split_lists(tmp_path, monkeypatch, part, lists):
    data = write_prepared(tmp_path, train=[clip("silent"), TALKER], val=[clip("v")], test=[clip("t"), clip("u")])
    for split, name in zip(("train", "val", "test"), lists, strict=True):
        (data / f"split/{split}.list").rename(data / "split" / name)
    shutil.copy(data / "result_TTM/c.json", data / "result_TTM/unlisted.json")
    (data / "json_original/c/._track_0.json").write_bytes(b"\0\5")
    monkeypatch.chdir(tmp_path)

    reading = prepared.read(Path(part))

    assert prepared.recognises(Path(part))
    assert (reading.root, reading.partial_download) == (data, True)
    assert [(c.id, c.split, c.group, c.wearer, len(c.utterances)) for c in reading.clips] == [
        ("c", "train", "c", "0", 1),
        ("silent", "train", "silent", "0", 0),
        ("v", "val", "v", "0", 0),
    ]
    assert reading.clips[0].media == Media(path=str(data / "videos/c.mp4"), from_first_frame=True, box_only=True)
    assert reading.dropped == {"test clips, which have no annotations": 2, "clips in no split list": 1}


def test_each_folder_has_one_reader(tmp_path):
    write_download(tmp_path, train=[TALKER])
    assert (ego4d.recognises(tmp_path), prepared.recognises(tmp_path)) == (True, False)
    data = write_prepared(tmp_path, train=[TALKER])
    write_annotations(data / "json/av_train.json", "train", [TALKER])
    for path in (tmp_path, data):
        assert (ego4d.recognises(path), prepared.recognises(path)) == (False, True)
    assert ego4d.recognises(tmp_path / "v2/annotations")


def test_label_is_the_speaker_and_any_tag_is_a_positive(tmp_path):
    data = write_prepared(tmp_path, train=[clip("c")])
    (data / "result_TTM/c.json").write_text(
        """[{"label": 1, "start_frame": 0, "end_frame": 29},
            {"label": 2, "start_frame": 30, "end_frame": 30, "tags": 0},
            {"label": "'2'", "start_frame": 60, "end_frame": 89, "tags": 1},
            {"label": 0, "start_frame": 90, "end_frame": 119, "tags": 1},
            {"label": -1, "start_frame": 120, "end_frame": 149}]"""
    )
    reading = prepared.read(data)
    assert reading.clips[0].utterances == [
        Utterance(Span("1", 0, 1000), "", 0),
        Utterance(Span("2", 1000, 1033), "", 1),
        Utterance(Span("2", 2000, 3000), "", 1),
        Utterance(Span("0", 3000, 4000), "", None),
        Utterance(Span("-1", 4000, 5000), "", 0),
    ]
    assert reading.dropped == {"targets on the wearer's own speech, ignored": 1}


def test_boxes_are_cleaned_as_a_downloads_are(tmp_path):
    one = person(
        "'1'",
        track([box(1, x=99)], "track_visual_anchor_0"),
        track([box(0, x=-5), box(3, width=0), box(6, x=1)], "track_2"),
        track([box(6, x=2)], "track_10"),
    )
    # A track's name is its file's, so two people can share a file.
    two = person("2", track([box(9)], "track_2"))
    reading = prepared.read(write_prepared(tmp_path, train=[clip("c", persons=[one, two])]))
    faces = reading.clips[0].faces
    assert (faces.people, faces.person.tolist(), faces.time_ms.tolist()) == (("1", "2"), [0, 0, 1], [0, 200, 300])
    assert faces.xywh.tolist() == [[-5, 20, 30, 40], [1, 20, 30, 40], [10, 20, 30, 40]]
    assert reading.dropped == {
        "boxes in anchor tracks": 1,
        "boxes with no width or height": 1,
        "further boxes of one person on one frame": 1,
    }


def test_a_second_run_of_the_scripts_adds_nothing(tmp_path):
    write_prepared(tmp_path, train=[TALKER])
    reading = prepared.read(write_prepared(tmp_path, train=[TALKER]))
    assert (len(reading.clips[0].utterances), len(reading.clips[0].faces)) == (1, 2)
    assert reading.dropped == {"repeated JSON documents, merged": 2}


@pytest.mark.parametrize("name", ["av.json", "av_train.json"])
def test_the_annotations_give_groups_and_lengths(tmp_path, name):
    fields = {"frames": 300, "persons": [person("1", track([box(299), box(300)]))], "talking": [talk("1", 9, 11)]}
    known, unknown = clip("a", video_uid="v", **fields), clip("b", video_uid="v", **fields)
    data = write_prepared(tmp_path, train=[known, unknown])
    write_annotations(data / "json" / name, "train", [known])
    read = [(c.group, c.utterances[0].span.end_ms, len(c.faces)) for c in prepared.read(data).clips]
    assert read == [("v", 10_000, 1), ("b", 11_033, 2)]


@pytest.mark.parametrize("name", ["result_TTM/c.json", "json_original/c/track_0.json"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data + data[:-9], "cut short"),
        (lambda data: data.replace(b"frame", b"time"), "missing required field"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, cause):
    file = write_prepared(tmp_path, train=[TALKER]) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"{name} .*{cause}.*run the baseline's scripts again"):
        prepared.read(tmp_path)


@pytest.mark.parametrize(
    ("folder", "cause"), [("json_original", "is absent"), ("result_TTM", "is absent"), ("split", "lists no train")]
)
def test_a_missing_folder_is_named(tmp_path, folder, cause):
    shutil.rmtree(write_prepared(tmp_path, train=[TALKER]) / folder)
    assert prepared.recognises(tmp_path)
    with pytest.raises(InputError, match=f"data/{folder} {cause}"):
        prepared.read(tmp_path)


def test_a_clip_in_two_splits_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"val\.list lists clip c, which is in train too"):
        prepared.read(write_prepared(tmp_path, train=[TALKER], val=[TALKER]))
