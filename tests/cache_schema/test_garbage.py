"""What `gc` spares, and how a damaged catalog is recovered."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import CHEAP, STAGE_FILES, Dataset, run_cli, snapshot, write_random_video

import egocache
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.garbage import predictions_root, protect
from egocache.support.errors import InputError

LOUDNESS = [STAGE_FILES["loudness"]]


@pytest.fixture
def other(tmp_path):
    """A second dataset, which shares no entry with the first."""
    other = Dataset(tmp_path / "other", clip_count=0)
    other.add_clip("theirs")
    write_random_video(other.save() / "0.mp4", seed=99)
    return other


def entries():
    return set(Path("cache").glob("features/*/*/*/values"))


def spared(**options):
    """The names of what `gc --delete` spares. It must have removed no entry."""
    before = entries()
    report = egocache.gc(delete=True, **options)
    assert entries() == before
    return sorted(report.spared)


def drop_clip(dataset, name):
    for table in dataset.clips, dataset.utterances, dataset.boxes:
        table[:] = [row for row in table if row["clip"] != name]
    egocache.ingest(dataset.save())


@pytest.mark.parametrize("has_spare", [True, False])
@pytest.mark.parametrize(("file", "place"), [("label/c.0", 0), ("zarr.json", 0), ("zarr.json", -30)])
def test_a_damaged_catalog_keeps_every_dataset(dataset, other, file, place, has_spare):
    egocache.ingest(dataset.folder, other.folder)
    egocache.extract(stages=LOUDNESS)
    egocache.gc(delete=True)
    before, labels = snapshot("cache", ["loudness"]), egocache.open().utterances.label.tolist()
    (path,) = Path("cache/catalogs").glob(f"*/{file}")
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    if not has_spare:
        shutil.rmtree("cache/spare-catalogs")
    egocache.ingest(dataset.folder)
    assert spared() == []
    assert snapshot("cache", ["loudness"]) == before
    assert egocache.open().utterances.label.tolist() == labels
    assert egocache.verify().damaged == []


def test_features_of_a_dataset_that_was_away_during_recovery_are_spared(dataset, other, caplog):
    egocache.ingest(dataset.folder, other.folder)
    egocache.extract(stages=LOUDNESS)
    for path in Path("cache").glob("*catalogs/*/label/c.0"):
        path.unlink()
    away = other.folder.rename("away")
    egocache.ingest(dataset.folder)
    assert "other does not exist" in caplog.text
    away.rename(other.folder)
    assert spared() == ["theirs"]
    assert egocache.extract(other.folder, stages=LOUDNESS).computed == 0


def test_a_dropped_clip_goes_only_if_it_can_be_made_again_or_is_named(dataset):
    egocache.extract(dataset.folder, stages=LOUDNESS)
    drop_clip(dataset, "clip0")
    egocache.gc(delete=True)
    assert len(entries()) == 2
    (dataset.folder / "1.mp4").unlink()
    drop_clip(dataset, "clip1")
    assert spared() == spared() == ["clip1"]
    with pytest.raises(InputError, match="--remove clip2 is neither"):
        egocache.gc(delete=True, remove=["clip2"])
    egocache.gc(delete=True, remove=["clip1"])
    assert len(entries()) == 1


def test_a_replaced_datasets_features_are_spared(dataset, tmp_path):
    egocache.extract(dataset.folder, stages=LOUDNESS)
    write_random_video(Dataset(tmp_path / "other", clip_count=1).folder / "0.mp4", seed=99)
    egocache.ingest(tmp_path / "other", replace=True)
    assert spared() == spared() == ["clip0", "clip1", "clip2"]


def test_a_deleted_plain_video_keeps_its_clip_and_features(tmp_path):
    first, _ = (write_random_video(tmp_path / f"videos/{seed}.mp4", seed, seconds=1) for seed in range(2))
    egocache.extract("videos", stages=["voice", *LOUDNESS])
    assert entries()
    first.unlink()
    assert egocache.ingest("videos").removed == []
    assert spared() == []
    assert egocache.ingest("videos", replace=True).removed == ["0.mp4"]
    assert set(spared()) == {"0.mp4"}


def test_imported_features_are_spared_until_named(dataset):
    egocache.ingest(dataset.folder)
    Path("arrays").mkdir()
    names = []
    for value in 0, 1:
        for clip in "clip0", "clip1", "clip2":
            np.save(f"arrays/{clip}.npy", np.full((20, 2), value, "f4"))
        names.append(egocache.import_features("arrays", "mine", rate_hz=10).recipe)
    assert spared(old_recipes=True) == names[:1]
    egocache.gc(delete=True, remove=names)
    assert (entries(), egocache.open().stages) == (set(), [])


def test_a_run_is_protected_when_the_cache_would_not_take_its_record(cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    opened = egocache.open()
    with monkeypatch.context() as read_only:
        read_only.setattr(Store, "lock", refuse)
        protect(opened, Path("run"), [opened.recipe("grey")])
    egocache.extract(stages=CHEAP, settings={"colour.offset": 1})
    assert spared(old_recipes=True) == []


def test_what_predict_keeps_is_listed_and_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for seed in range(2):
        egocache.ingest(write_random_video(tmp_path / f"{seed}.mp4", seed, 1), cache=predictions_root() / str(seed))

    def listed():
        return [Path(item.reason).name for item in egocache.gc(predictions=True).items]

    assert "0.mp4" in run_cli("status", "--predictions").stdout
    assert listed() == ["0.mp4", "1.mp4"]
    egocache.gc(predictions=True, delete=True, remove=["0.mp4"])
    with Store(predictions_root() / "1").workspace():
        egocache.gc(predictions=True, delete=True)
    assert listed() == ["1.mp4"]
    egocache.gc(predictions=True, delete=True)
    assert listed() == []


def test_a_damaged_root_is_rebuilt_with_every_dataset_and_recipe(cache, dataset, other):
    egocache.extract(other.folder, stages=CHEAP)
    before, root = snapshot(cache), cache / "zarr.json"
    root.write_bytes(b"X" + root.read_bytes()[1:])
    egocache.ingest(dataset.folder)
    assert spared() == []
    assert snapshot(cache) == before
