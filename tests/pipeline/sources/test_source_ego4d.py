import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from ego4d_files import box, clip, media_path, person, talk, track, transcription, write_download
from hypothesis import given, settings
from hypothesis import strategies as st

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.ego4d import download as ego4d
from egocache.support.errors import InputError


def ego4d_media(path, **fields):
    return Media(path=str(path), from_first_frame=True, box_only=True, **fields)


def read_one(root, **fields):
    reading = ego4d.read(write_download(root, train=[clip("c", **fields)]))
    return reading.clips[0], reading.dropped


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("part", ["", "{}", "{}/annotations", "{}/annotations/av_val.json"])
def test_any_part_of_a_download_names_all_of_it(tmp_path, monkeypatch, version, part):
    train = [clip("b", video_uid="v"), clip("a", video_uid="v")]
    write_download(tmp_path, train=train, val=[clip("c")], test=[clip("d"), clip("e")], version=version)
    monkeypatch.chdir(tmp_path)
    path = Path(part.format(version))

    reading = ego4d.read(path)

    assert ego4d.recognises(path)
    assert (reading.root, reading.partial_download) == (tmp_path, True)
    assert [(c.id, c.split, c.group, c.wearer) for c in reading.clips] == [
        ("a", "train", "v", "0"),
        ("b", "train", "v", "0"),
        ("c", "val", "video-c", "0"),
    ]
    assert reading.clips[0].media == ego4d_media(tmp_path / version / "clips/a.mp4")
    assert reading.dropped == {"test clips, which have no annotations": 2}


def test_other_things_are_not_recognised(tmp_path):
    write_download(tmp_path, train=[clip("c")], sizes={})
    video = media_path(tmp_path, "c")
    video.touch()
    for path in (video, video.parent, tmp_path / "ego4d.json", tmp_path / "absent"):
        assert not ego4d.recognises(path)


def test_v2_is_preferred_but_videos_are_found_under_v1(tmp_path):
    write_download(tmp_path, train=[clip("old")], version="v1")
    write_download(tmp_path, train=[clip("new")])
    video = media_path(tmp_path, "new", version="v1")
    video.touch()
    assert [(c.id, c.media.path) for c in ego4d.read(tmp_path).clips] == [("new", str(video))]
    assert [c.id for c in ego4d.read(tmp_path / "v1").clips] == ["old"]


def test_annotations_linked_from_another_disk_stay_part_of_the_download(tmp_path):
    write_download(tmp_path / "disk", train=[clip("c")])
    video = media_path(tmp_path / "download", "c")
    video.touch()
    link = tmp_path / "download/v2/annotations"
    link.symlink_to(tmp_path / "disk/v2/annotations")
    assert ego4d.read(link).clips[0].media.path == str(video)


def test_media_in_order_of_preference(tmp_path):
    train = [clip("c", video_uid="v", video_start_frame=9000, frames=450)]
    write_download(tmp_path, train=train, sizes={"v": (1920, 1440)})
    expected = [
        ego4d_media(media_path(tmp_path, "c", "clips")),
        ego4d_media(media_path(tmp_path, "c", "clips_540ss"), box_frame_width=1920),
        ego4d_media(media_path(tmp_path, "v", "full_scale"), offset_s=300, duration_s=15),
        ego4d_media(media_path(tmp_path, "v", "video_540ss"), offset_s=300, duration_s=15, box_frame_width=1920),
    ]
    for media in reversed(expected):
        Path(media.path).touch()
        assert ego4d.read(tmp_path).clips[0].media == media


@pytest.mark.parametrize(
    ("folder", "size", "width"),
    [("clips_540ss", (1920, 1080), None), ("clips", (1920, 1080), 960), ("clips", (1080, 1920), 540)],
)
def test_downscaled_boxes_say_so_on_full_size_video(tmp_path, folder, size, width):
    write_download(tmp_path, train=[clip("c")], folder="annotations_540ss", sizes={"video-c": size})
    media_path(tmp_path, "c", folder).touch()
    assert ego4d.read(tmp_path).clips[0].media.box_frame_width == width


@pytest.mark.parametrize(("annotations", "videos"), [("annotations", "clips_540ss"), ("annotations_540ss", "clips")])
@pytest.mark.parametrize(
    ("sizes", "cause"), [(None, "is absent"), ({"video-c": (None, None)}, "gives no size for video video-c")]
)
def test_boxes_that_cannot_be_scaled_are_an_error(tmp_path, annotations, videos, sizes, cause):
    write_download(tmp_path, train=[clip("c")], folder=annotations, sizes=sizes)
    media_path(tmp_path, "c", videos).touch()
    with pytest.raises(InputError, match=f"ego4d.json {cause}"):
        ego4d.read(tmp_path)


def test_metadata_is_not_read_unless_needed(tmp_path):
    (tmp_path / "ego4d.json").write_text("{cut short")
    media_path(tmp_path, "c").touch()
    assert read_one(tmp_path)[0].media.box_frame_width is None


def test_the_label_is_target_and_the_wearer_has_none(tmp_path):
    talking = [
        talk("1", 0, 1, target="0", is_at_me=True),
        talk("1", 1, 2, target="1", is_at_me=False),
        talk("1", 2, 3, target=None, is_at_me=True),
        talk("0", 3, 4, target="1"),
        talk("0", 4, 5),
    ]
    read, dropped = read_one(tmp_path, talking=talking)
    assert [u.label for u in read.utterances] == [1, 1, 0, None, None]
    assert dropped == {"targets on the wearer's own speech, ignored": 1}


def test_the_wearer_is_found_by_flag_not_by_position(tmp_path):
    persons = [person("0"), person("3", wearer=True)]
    read, _ = read_one(tmp_path, persons=persons, talking=[talk("0", 0, 1), talk("3", 1, 2)])
    assert (read.wearer, [u.label for u in read.utterances]) == ("3", [0, None])


def test_speaker_ids(tmp_path):
    written = ["'2'", "-1", ":-1", "", "9", None]
    read, dropped = read_one(tmp_path, talking=[talk(s, i, i + 1, "1") for i, s in enumerate(written)])
    assert [(u.span.speaker, u.label) for u in read.utterances] == [("2", 1)] + [("-1", 1)] * 4
    assert dropped == {
        "talking segments by unlisted people, kept as unknown speakers": 1,
        "talking segments with no speaker": 1,
    }


def test_faulty_spans(tmp_path):
    repeated = [talk("1", 1, 2), talk("1", 1, 2, "0"), talk("'1'", 1, 2)]
    talking = [talk("2", 9, 11.025), talk("2", 3, 3), talk("2", 10.2, 11), talk("2", -0.5, 0.5), *repeated]
    read, dropped = read_one(tmp_path, frames=300, talking=talking)
    assert read.utterances == [
        Utterance(Span("2", 0, 500), "", 0),
        Utterance(Span("1", 1000, 2000), "", 1),
        Utterance(Span("2", 9000, 10000), "", 0),
    ]
    assert dropped == {
        "talking segments cut to fit their clip": 2,
        "talking segments of zero length or outside their clip": 2,
        "repeated talking segments, merged": 2,
    }


def test_text_is_joined_by_speaker_and_overlap(tmp_path):
    transcriptions = [
        transcription("1", 1.0, 1.7, " there [laugh] "),
        transcription("1", 0.0, 1.0, "hello"),
        transcription("1", 1.8, 4.0, "mostly in the second"),
        transcription("-1", 0.0, 1.0, "who"),
        transcription("2", 2.0, 3.0, "touches but does not overlap"),
        transcription("2", 0.0, 2.0, "  "),
    ]
    talking = [talk("-1", 0, 1), talk("1", 0, 2), talk("2", 0, 2), talk("1", 3, 5)]
    read, dropped = read_one(tmp_path, talking=talking, transcriptions=transcriptions)
    assert [u.text for u in read.utterances] == ["who", "hello there [laugh]", "", "mostly in the second"]
    assert dropped == {
        "blank transcriptions": 1,
        "transcriptions that overlap no utterance of their speaker": 1,
    }


def test_faulty_boxes(tmp_path):
    one = person(
        "'1'",
        track([box(0, x=99)], "track_visual_anchor_0"),
        track([box(0, x=-5, y=-2.5), box(3, width=0), box(6, height=-1), box(299, x=1), box(300)]),
        track([box(299, x=2), box(3, x=3)], "track_1"),
    )
    read, dropped = read_one(tmp_path, frames=300, video_start_frame=900, persons=[one, person("", track([box(1)]))])
    assert read.faces.people == ("1",)
    assert read.faces.time_ms.tolist() == [0, 100, 9967]
    assert read.faces.xywh.tolist() == [[-5, -2.5, 30, 40], [3, 20, 30, 40], [1, 20, 30, 40]]
    assert dropped == {
        "boxes in anchor tracks": 1,
        "boxes with no width or height": 2,
        "boxes outside their clip's frames": 1,
        "further boxes of one person on one frame": 1,
        "boxes of people with no id": 1,
    }


def test_null_lists_give_an_empty_clip(tmp_path):
    write_download(tmp_path, test=[clip("c")])
    with pytest.raises(InputError, match=r"neither av_train\.json nor av_val\.json.*ego4d -o"):
        ego4d.read(tmp_path)
    annotations = tmp_path / "v2/annotations"
    shutil.copy(annotations / "av_test_unannotated.json", annotations / "av_val.json")
    [read] = ego4d.read(tmp_path).clips
    assert (read.wearer, read.utterances, len(read.faces)) == ("0", [], 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b'"video-c"', b'"\xe9"'), "not UTF-8"),
        (lambda data: data.replace(b'"target"', b'"tags"'), r"`target`.*social_segments_talking\[0\]"),
        (lambda data: data.replace(b'"x": 10', b'"x": null'), r"persons\[1\].*track\[0\]\.x"),
    ],
)
def test_a_damaged_file_is_named_with_the_place(tmp_path, damage, message):
    write_download(tmp_path, val=[clip("c", persons=[person("1", track([box(0)]))], talking=[talk("1", 0, 1)])])
    file = tmp_path / "v2/annotations/av_val.json"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=rf"av_val\.json .*{message}.*Download it again"):
        ego4d.read(tmp_path)


def test_a_clip_in_both_splits_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"av_val\.json lists clip c, which av_train\.json"):
        ego4d.read(write_download(tmp_path, train=[clip("c")], val=[clip("c")]))


def test_readers_import_nothing_heavy():
    code = "import sys; import egocache.pipeline.sources.ingest; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "av", "zarr"} & set(modules)


times_s = st.sampled_from([0, 1, 2.5, 10]) | st.floats(-2, 12)
speakers = st.sampled_from(["0", "1", "'1'", "2", "7", "-1", "", None])
segments = st.builds(talk, speakers, times_s, times_s, st.sampled_from([None, "0", "1"]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(segments, max_size=12), st.lists(st.tuples(speakers, times_s, times_s), max_size=6))
def test_every_record_is_kept_once_or_counted_whatever_the_order(talking, heard):
    texts = [transcription(*record, f"word{index}") for index, record in enumerate(heard)]
    with tempfile.TemporaryDirectory() as folder:
        read, dropped = read_one(Path(folder), frames=299, talking=talking, transcriptions=texts)
        again, _ = read_one(Path(folder), frames=299, talking=talking[::-1], transcriptions=texts[::-1])

    assert read.utterances == again.utterances
    for span, _, label in read.utterances:
        assert 0 <= span.start_ms < span.end_ms <= 9967
        assert (label is None) == (span.speaker == "0")
    assert len(talking) == (
        len({u.span for u in read.utterances})
        + dropped["talking segments with no speaker"]
        + dropped["talking segments of zero length or outside their clip"]
        + dropped["repeated talking segments, merged"]
    )
    words = " ".join(u.text for u in read.utterances).split()
    assert len(texts) == len(words) + dropped["transcriptions that overlap no utterance of their speaker"]
