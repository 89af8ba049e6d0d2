import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ego4d_files import SAMPLE_RATE_HZ, clip, write_download, write_segment
from PIL import Image

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.ego4d import download as ego4d
from egocache.pipeline.sources.ego4d import social_test
from egocache.support.errors import InputError

A, B = "a" * 32, "b" * 32


def segment(root, segment_id=A, duration_s=1.0, frames=(0,)):
    silence = np.zeros(round(duration_s * SAMPLE_RATE_HZ))
    return write_segment(root, segment_id, silence, dict.fromkeys(frames, Image.new("RGB", (224, 224))))


@pytest.mark.parametrize("below", ["v1/social_test", "v1/social_test/final_test_data", "data/final_test_data"])
def test_any_folder_on_the_way_to_the_segments_names_them(tmp_path, monkeypatch, below):
    root = tmp_path / "download" / below
    shutil.copytree(segment(tmp_path), root / A)
    monkeypatch.chdir(tmp_path / "download")
    for path in (Path(below), *Path(below).parents):
        assert social_test.recognises(path)
        assert social_test.read(path).root == root


def test_a_download_with_annotations_too_is_two_datasets(tmp_path):
    write_download(tmp_path, train=[clip("c")])
    assert not social_test.recognises(tmp_path)
    folder = segment(tmp_path)
    assert (ego4d.read(tmp_path).root, social_test.read(tmp_path).root) == (tmp_path, folder.parent)
    assert not social_test.recognises(tmp_path / "v2")


def test_a_segment_is_one_unlabelled_utterance_with_a_box_per_image(tmp_path):
    folder = segment(tmp_path, frames=[10, 9, 100, 3])
    [read] = social_test.read(tmp_path).clips
    assert (read.id, read.group, read.split, read.wearer) == (A, A, "test", "")
    assert read.media == Media(path=str(folder), is_segment=True, box_only=True)
    assert read.utterances == [Utterance(Span("1", 0, 3367), "", None)]
    assert read.faces.people == ("1",)
    assert read.faces.time_ms.tolist() == [100, 300, 333, 3333]
    assert read.faces.xywh.tolist() == [[0, 0, 224, 224]] * 4


@pytest.mark.parametrize(
    ("duration_s", "frames", "end_ms"), [(12.345, [5], 12345), (0.02, [], 20), (0.5, [29], 1000), (0, [2], 100)]
)
def test_a_segment_ends_with_the_later_of_sound_and_faces(tmp_path, duration_s, frames, end_ms):
    segment(tmp_path, duration_s=duration_s, frames=frames)
    [read] = social_test.read(tmp_path).clips
    assert (read.utterances[0].span.end_ms, len(read.faces)) == (end_ms, len(frames))


def test_stray_files_are_ignored(tmp_path):
    folder = segment(tmp_path, frames=[3])
    for name in ("._4.jpg", ".DS_Store", "5.jpg.part", "3 copy.jpg"):
        (folder / "face" / name).touch()
    (folder.parent / ".DS_Store").touch()
    (folder.parent / "__MACOSX" / A / "face").mkdir(parents=True)
    (folder.parent / f".{B}" / "face").mkdir(parents=True)
    assert [(c.id, len(c.faces)) for c in social_test.read(tmp_path).clips] == [(A, 1)]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda wav: shutil.rmtree(wav.parent), "No such file"),
        (lambda wav: wav.write_bytes(b""), "cannot be read"),
        (lambda wav: wav.write_text("<html>Access denied</html>"), "cannot be read"),
        (lambda wav: wav.write_bytes(wav.read_bytes()[:44]), "holds no sound"),
    ],
)
def test_a_faulty_wav_is_named(tmp_path, damage, cause):
    damage(segment(tmp_path, frames=[]) / "audio/aud.wav")
    with pytest.raises(InputError, match=rf"{A}/audio/aud\.wav .*{cause}.*Unpack the test set again"):
        social_test.read(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("data.tar.gz", r"Unpack .*data\.tar\.gz"), ("manifest.csv", "ego4d -o")]
)
def test_a_folder_without_segments_is_an_error_only_when_named(tmp_path, name, message):
    folder = tmp_path / "v1/social_test"
    folder.mkdir(parents=True)
    (folder / name).touch()
    assert not social_test.recognises(tmp_path)
    assert social_test.recognises(folder)
    with pytest.raises(InputError, match=f"has no segments.*{message}"):
        social_test.read(folder)


@pytest.mark.parametrize("place", ["v1/social_test", "v1/social_test/final_test_data"])
def test_what_seg_info_lists_must_be_there(tmp_path, place):
    first, second = segment(tmp_path, A, frames=[3, 10]), segment(tmp_path, B)
    listed = {A: {"frame_list": [3, 10], "frame_num": 31}, B: {"frame_list": [0], "frame_num": 31}}
    (tmp_path / place / "seg_info.json").write_text(json.dumps(listed))
    assert [c.id for c in social_test.read(tmp_path).clips] == [A, B]

    (first / "face/10.jpg").unlink()
    shutil.rmtree(second)
    with pytest.raises(InputError, match=rf"incomplete: it lacks {A}/face/10\.jpg, {B}, which .*seg_info\.json"):
        social_test.read(tmp_path)
