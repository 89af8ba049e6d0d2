"""Annotation files that change after they were ingested."""

import json
import os
import shlex
import shutil
import time
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest
from ego4d_files import box, clip, person, talk, track, write_download, write_prepared
from support import CHEAP, CHEAP_INPUTS, STAGE_FILES, write_tables

import egocache
from egocache.cache_schema.catalog import Catalog
from egocache.cache_schema.store import Store
from egocache.pipeline.sources import tables
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.settings import parse_assignments

TALKER = clip("a", persons=[person("1", track([box(0), box(3)]))], talking=[talk("1", 0, 1, "0"), talk("1", 2, 3)])


def changes():
    return [(Path(each.path).name, each.change) for each in egocache.status().changed_files]


def follow_advice(name):
    """Runs the command that the refusal gives."""
    with pytest.raises(InputError, match=name) as refusal:
        egocache.open().dataset([], labelled=False)
    _, verb, *paths, _, cache = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert verb == "ingest"
    egocache.ingest(*paths, cache=cache)
    assert changes() == []


def flip_labels(dataset):
    path = dataset.folder / "utterances.csv"
    path.write_bytes(path.read_bytes().replace(b",1\r", b",x\r").replace(b",0\r", b",1\r").replace(b",x\r", b",0\r"))


def forget_files():
    """Makes the catalog one that lists no annotation files."""
    store = Store("cache")
    with store.workspace() as workspace, store.changing_state() as state:
        catalog = Catalog.read(store, state.catalog)
        catalog.watched = {}
        state.catalog = catalog.write(store, workspace)


def test_every_command_refuses_edited_labels(cache, dataset):
    run = egocache.train_head("egoadapt", settings={**CHEAP_INPUTS, "epochs": 1, "cross_layers": 1}).run
    opened_before = egocache.open()
    opened_before.dataset(["colour"])
    flip_labels(dataset)
    for command in (
        lambda: opened_before.dataset(["colour"]),
        lambda: egocache.open().utterances,
        lambda: egocache.open().read("colour", "clip0:a:100-700"),
        lambda: egocache.extract(stages=CHEAP),
        lambda: egocache.dry_run(stages=CHEAP),
        lambda: egocache.train_head("egoadapt", settings=CHEAP_INPUTS),
        lambda: egocache.evaluate(run, split="train"),
        lambda: egocache.export("tables"),
        lambda: egocache.export("features.h5"),
        lambda: egocache.report(),
        lambda: egocache.gc(delete=True),
    ):
        with pytest.raises(InputError, match=r"utterances\.csv has changed.*egocache ingest"):
            command()
    assert "utterances.csv has changed" in egocache.status().describe()
    follow_advice("utterances.csv")
    assert egocache.open().utterances.label[0] == 0
    assert egocache.extract(stages=CHEAP).computed == 0


def test_touched_moved_and_deleted_tables_are_no_change(dataset):
    egocache.ingest(dataset.folder)
    dataset.save()
    assert changes() == []
    for table in dataset.folder.glob("*.csv"):
        table.unlink()
    assert changes() == []
    shutil.rmtree(dataset.folder)
    assert len(egocache.open().utterances) == 9


def test_a_table_that_goes_or_appears_is_a_change(dataset):
    egocache.ingest(dataset.folder)
    away = (dataset.folder / "boxes.csv").rename("away.csv")
    assert changes() == [("boxes.csv", "gone")]
    follow_advice("boxes.csv")
    away.rename(dataset.folder / "Boxes.CSV")
    assert changes() == [("Boxes.CSV", "appeared")]


def test_an_ego4d_download_is_watched(tmp_path):
    download = write_download(tmp_path / "ego4d", train=[clip("t")], val=[TALKER])
    val = download / "v2/annotations/av_val.json"
    away = val.rename("away.json")
    egocache.ingest(download)
    away.rename(val)
    assert changes() == [("av_val.json", "appeared")]
    follow_advice("av_val.json")
    annotations = json.loads(val.read_text())
    annotations["videos"][0]["clips"][0]["social_segments_talking"].pop()
    val.write_text(json.dumps(annotations))
    follow_advice("av_val.json")
    assert len(egocache.open().utterances) == 1


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("result_TTM/a.json", "[]", "a.json"),
        ("result_TTM/silent.json", "[]", "silent.json"),
        ("json_original/a/track_0.json", "[]", "json_original/a"),
        ("split/val.list", "new", "val.list"),
    ],
)
def test_a_prepared_folder_is_watched(tmp_path, file, content, named):
    data = write_prepared(tmp_path / "baseline", train=[TALKER, clip("silent")])
    egocache.ingest(data)
    (data / file).write_text(content)
    follow_advice(named)


def test_a_catalog_that_lists_no_files_is_compared_with_its_dataset(dataset, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    egocache.ingest(dataset.folder)
    forget_files()
    dataset.save()
    assert changes() == []
    flip_labels(dataset)
    assert ("utterances.csv", "changed") in changes()
    flip_labels(dataset)
    assert changes() == []
    flip_labels(dataset)
    shutil.rmtree(tmp_path / "home")
    follow_advice("utterances.csv")


def test_a_file_that_is_saved_during_ingest_is_refused(dataset, monkeypatch):
    def read_then_save(path):
        reading = read(path)
        flip_labels(dataset)
        os.utime(dataset.folder / "utterances.csv", ns=(0, time.time_ns()))  # the file system's clock is coarse
        return reading

    read = tables.read
    monkeypatch.setattr(tables, "read", read_then_save)
    with pytest.raises(InputError, match=r"utterances\.csv changed while it was being read"):
        egocache.ingest(dataset.folder)


def test_a_notice_travels_with_the_data(tmp_path):
    folder = write_tables(tmp_path / "data", [{"clip": "c"}], [{"clip": "c", "speaker": "a", "start": 0, "end": 1}])
    (folder / "NOTICE.txt").write_text("\ufeffThis is\r\nsynthetic.\r\n")
    egocache.ingest(folder)
    shutil.rmtree(folder)
    assert egocache.open().catalog.notices == ["This is synthetic."]
    assert "This is synthetic." in egocache.status().describe()


def test_an_edited_side_file_of_a_users_stage_is_refused_until_it_is_extracted(dataset):
    gain = Path("gain.txt")
    gain.write_text("1")
    egocache.extract(dataset.folder, stages=CHEAP[1:], settings={"colour.weights": "gain.txt", "colour.offset": 1})
    gain.touch()
    old, utterance = egocache.open().recipe("grey").name, egocache.open().utterances.id[0]
    before = egocache.open().read("grey", utterance).values[0]

    gain.write_text("2")
    assert "gain.txt has changed" in egocache.status().describe()
    assert egocache.open().read(old, utterance).values[0] == before
    with pytest.raises(NotExtractedError, match=r"gain.txt has changed"):
        egocache.train_head("social", settings={"gaze": "colour"})
    with pytest.raises(NotExtractedError, match=r"gain.txt has changed") as refusal:
        egocache.open().read("grey", utterance)

    words = shlex.split(str(refusal.value).partition("Run: ")[2].splitlines()[0])
    stages, values = ([b for a, b in pairwise(words) if a == option] for option in ("--stage", "--set"))
    egocache.extract(stages=stages, settings=parse_assignments(values))
    gain.unlink()
    assert egocache.open().read("grey", utterance).values[0] == pytest.approx(2 * before - 1, rel=1e-2)


@pytest.mark.parametrize(("frame_stride", "is_wrong"), [(1, True), (6, False)])
def test_face_features_that_are_denser_than_their_recipe_states_are_refused(dataset, frame_stride, is_wrong):
    code = Path(STAGE_FILES["colour"]).read_text()
    Path("slow.py").write_text(code.replace("(FaceStage):", f"(FaceStage):\n    frame_stride = {frame_stride}"))
    egocache.extract(dataset.folder, stages=["slow.py"])
    cache = egocache.open()
    made = cache.recipe("slow")
    stated = msgspec.structs.replace(made, rate_hz=5, declared=None)
    cache.store.recipe_path(made).rename(cache.store.recipe_path(stated))
    assert bool(cache.advice_if_outdated(stated)) == is_wrong
