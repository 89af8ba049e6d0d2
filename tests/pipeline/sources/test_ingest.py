import shlex
import shutil
import subprocess

import numpy as np
import pytest
from ego4d_files import clip, media_path, talk, write_download
from support import CHEAP, SHARED, Dataset, needs_shared, snapshot, write_random_video, write_video

import egocache
from egocache.support.errors import InputError


def clips_in_cache():
    return sorted(egocache.open().catalog.clips)


@pytest.fixture
def download(tmp_path):
    return write_download(tmp_path / "ego4d", train=[clip(name, talking=[talk("1", 0, 1, "0")]) for name in "abc"])


def test_ego4d_can_be_extracted_a_few_videos_at_a_time(download):
    first = write_random_video(media_path(download, "a"), seed=0)
    assert egocache.ingest(download).dropped == {"clips whose video is not downloaded": 2}
    egocache.extract(stages=CHEAP)
    before = snapshot("cache")
    first.unlink()
    write_random_video(media_path(download, "b"), seed=1)
    report = egocache.extract(download, stages=CHEAP)
    assert (report.computed, report.reused, report.failed) == (3, 3, 0)
    assert clips_in_cache() == ["a", "b"]
    assert before.items() < snapshot("cache").items()


def test_annotations_alone_register_but_media_stages_refuse(download):
    assert egocache.ingest(download).labelled == {"train": 3}
    with pytest.raises(InputError, match="needs media"):
        egocache.extract(stages=CHEAP)


def test_ingesting_again_follows_the_dataset(cache, dataset):
    for table in dataset.clips, dataset.utterances, dataset.boxes:
        table[:] = [row for row in table if row["clip"] != "clip1"]
    assert egocache.ingest(dataset.save()).removed_clips == 1
    assert clips_in_cache() == ["clip0", "clip2"]


def test_another_datasets_clip_of_the_same_id_is_refused(cache, tmp_path):
    before, other = snapshot(cache), Dataset(tmp_path / "other", clip_count=1)
    write_random_video(other.folder / "0.mp4", seed=99)
    with pytest.raises(InputError, match=r"clip0.*--replace"):
        egocache.ingest(other.folder)
    assert snapshot(cache) == before
    egocache.ingest(other.folder, replace=True)
    assert egocache.extract(stages=CHEAP).computed == 3


def test_a_copy_of_the_dataset_reuses_everything(cache, dataset, tmp_path):
    assert egocache.extract(shutil.copytree(dataset.folder, tmp_path / "copy"), stages=CHEAP).computed == 0


def test_bad_input_changes_nothing(cache, dataset):
    before, end = snapshot(cache), dataset.utterances[-1]["end"]
    dataset.utterances[-1]["end"] = "soon"
    with pytest.raises(InputError, match=r"utterances\.csv"):
        egocache.ingest(dataset.save())
    dataset.utterances[-1]["end"] = end
    dataset.save()
    assert snapshot(cache) == before


@needs_shared
def test_ami_has_its_published_counts():
    assert egocache.ingest(SHARED / "ami").labelled == {"train": 11_256, "val": 7_053}
    assert egocache.open().utterances.id.is_unique


def test_a_clip_id_in_two_datasets_at_once_is_refused(dataset, tmp_path):
    with pytest.raises(InputError, match=r"'clip0' is in both"):
        egocache.ingest(dataset.folder, Dataset(tmp_path / "other", clip_count=1).folder)


def test_a_deleted_datasets_clips_are_not_replaced_unasked(cache, dataset, tmp_path):
    shutil.rmtree(dataset.folder)
    write_random_video(Dataset(tmp_path / "other", clip_count=1).folder / "0.mp4", seed=99)
    with pytest.raises(InputError, match="--replace"):
        egocache.ingest(tmp_path / "other")


def test_a_moved_dataset_leaves_no_clips_behind(cache, dataset, tmp_path):
    dataset.folder = dataset.folder.rename(tmp_path / "moved")
    for table in dataset.clips, dataset.utterances, dataset.boxes:
        table[:] = [row for row in table if row["clip"] != "clip1"]
    assert egocache.ingest(dataset.save()).removed_clips == 1


def test_tables_copied_without_their_videos_keep_their_features(cache, dataset, tmp_path):
    copy = shutil.copytree(dataset.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.mp4"))
    assert egocache.extract(copy, stages=CHEAP).reused == 9


@pytest.mark.parametrize("replace", [False, True])
def test_clips_deleted_from_a_copy_leave_the_catalog(dataset, tmp_path, replace):
    egocache.ingest(original := dataset.folder)
    dataset.folder = shutil.copytree(original, tmp_path / "copy")
    for table in dataset.clips, dataset.utterances, dataset.boxes:
        table[:] = [row for row in table if row["clip"] == "clip1"]
    assert "clip0, clip2" in egocache.ingest(dataset.save(), replace=replace).describe()
    assert clips_in_cache() == ["clip1"]
    egocache.ingest(original)
    assert clips_in_cache() == ["clip0", "clip1", "clip2"]


def test_datasets_that_share_one_clip_keep_their_others(dataset, tmp_path):
    other = Dataset(tmp_path / "other", clip_count=1)
    for name in "xy":
        other.add_clip(name)
    egocache.ingest(dataset.folder)
    assert egocache.ingest(other.save()).removed == []
    assert clips_in_cache() == ["clip0", "clip1", "clip2", "x", "y"]


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_a_packed_test_set_is_named_with_a_command_that_unpacks_it(download, tmp_path, caplog, kind):
    if kind == "zip" and not shutil.which("unzip"):
        pytest.skip("needs unzip")
    (folder := download / "v1/social_test").mkdir(parents=True)
    sound = tmp_path / "packing/final_test_data" / ("a" * 32) / "audio/aud.wav"
    write_video(sound, [], [(0, np.zeros(1600))], rate_hz=16000)
    archive = shutil.make_archive(folder / "part 1", kind, tmp_path / "packing")
    assert archive in egocache.ingest(download).describe()
    for path in folder, archive:
        with pytest.raises(InputError, match="still packed"):
            egocache.ingest(path)
    (advice,) = [message for message in caplog.messages if "still packed" in message]
    subprocess.run(shlex.split(advice.partition("ingest again: ")[2]), check=True, capture_output=True)
    assert egocache.ingest(download).left_out == {}
    assert egocache.open().clip("a" * 32).split == "test"


def test_a_rotation_lasts_and_makes_only_pictures_stale(tmp_path):
    video = write_random_video(tmp_path / "a.mp4", seed=0, seconds=1)
    egocache.ingest(video)
    upright = egocache.open().clip("a.mp4").facets
    assert egocache.open().store.state().format == 1
    egocache.ingest(video, rotate=90)
    egocache.ingest(video)
    turned = egocache.open().clip("a.mp4").facets
    assert (turned.keys() - upright.keys(), upright.items() <= turned.items()) == ({"picture"}, True)
    assert egocache.open().store.state().format == 2
