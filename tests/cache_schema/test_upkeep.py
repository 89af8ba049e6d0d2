"""status, verify and gc."""

import shutil

import numpy as np
import pytest
from support import (
    CHEAP,
    CHEAP_INPUTS,
    STAGE_FILES,
    TINY_WHISPER,
    run_cli,
    snapshot,
    write_random_video,
    write_tables,
    write_video,
)
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import EntryWriter, Steps
from egocache.support.errors import DamagedError, EgocacheError


def entry_of(stage, clip):
    cache = egocache.open()
    return entry_path(cache.store, cache.recipe(stage), cache.clip(clip))


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-6])


def delete(path):
    path.unlink()


def reasons():
    return {(r.stage, p.clip): p.reason for r in egocache.status().recipes if r.current for p in r.problems}


def test_status_says_why_entries_are_stale(cache, dataset):
    dataset.boxes[0]["x"] += 1
    egocache.ingest(dataset.save())
    write_random_video(dataset.folder / "2.mp4", seed=9)
    assert reasons() == {
        **{(stage, "clip0"): "face boxes changed" for stage in ("colour", "grey")},
        **{(stage, "clip2"): "video changed" for stage in ("colour", "grey", "loudness")},
    }
    assert "loudness, clip clip2: video changed (stale)" in run_cli("status").stdout


def test_status_names_the_setting_that_changed(cache):
    egocache.extract(stages=CHEAP, settings={"colour.offset": 2})
    shutil.rmtree(entry_of("grey", "clip1"))
    assert reasons() == {("grey", "clip1"): "colour: offset 0.0 -> 2.0"}


@pytest.mark.parametrize("file", ["values/c.0.0", "present/c.0", "values/zarr.json", "zarr.json"])
@pytest.mark.parametrize("damage", [flip_byte, truncate, delete])
def test_damage_is_found_raises_on_reading_and_is_repaired(cache, file, damage):
    before = snapshot(cache)
    damage(entry_of("colour", "clip1") / file)
    with pytest.raises(DamagedError, match=r"colour of clip clip1 is damaged.*egocache verify"):
        snapshot(cache)
    assert [(found.what, found.clip) for found in egocache.verify().damaged] == [("colour", "clip1")]
    assert egocache.extract(stages=CHEAP).computed == 1
    assert egocache.verify().damaged == []
    assert snapshot(cache) == before


@pytest.mark.parametrize("damage", [truncate, delete])
def test_damage_after_opening_raises_too(cache, damage):
    opened = egocache.open()
    opened.read("colour", "clip1:a:100-700")
    damage(entry_of("colour", "clip1") / "values/c.0.0")
    with pytest.raises(DamagedError):
        opened.read("colour", "clip1:a:900-1800")


def test_verify_exits_with_1_and_names_the_entry(cache):
    assert run_cli("verify").returncode == 0
    flip_byte(entry_of("grey", "clip2") / "values/c.0.0")
    result = run_cli("verify")
    assert result.returncode == 1
    assert "grey of clip clip2" in result.stdout


@pytest.mark.parametrize("pattern", ["catalogs/*/label/c.0", "boxes/*/xywh/c.0.0"])
def test_damaged_annotations_are_mended_by_ingesting_again(cache, dataset, pattern):
    before = snapshot(cache)
    flip_byte(next(cache.glob(pattern)))
    (found,) = egocache.verify().damaged
    assert found.mend.startswith("egocache ingest")
    assert egocache.extract(dataset.folder, stages=CHEAP).computed == 0
    assert egocache.verify().damaged == []
    assert snapshot(cache) == before


def change_what_is_written(monkeypatch, change):
    append = EntryWriter.append

    def faulty_append(writer, steps):
        columns = {**steps.columns, "values": change(np.array(steps.columns["values"]))}
        return append(writer, Steps(steps.track, steps.time_s, steps.present, columns))

    monkeypatch.setattr(EntryWriter, "append", faulty_append)


def test_recomputing_finds_wrong_values_that_have_right_checksums(dataset, monkeypatch):
    with monkeypatch.context() as faulty:
        change_what_is_written(faulty, lambda rows: rows * 2)
        egocache.extract(dataset.folder, stages=[STAGE_FILES["loudness"]])
    assert egocache.verify().damaged == []
    assert len(egocache.verify(recompute=2).damaged) == 2
    with pytest.raises(EgocacheError, match="differ by 100%"):
        snapshot("cache", ["loudness"])
    assert egocache.extract(stages=[STAGE_FILES["loudness"]]).computed == 2
    assert len(egocache.verify(recompute=3).damaged) == 1


def test_gc_lists_and_removes_only_when_told(cache, dataset):
    old = entry_of("loudness", "clip0")
    write_random_video(dataset.folder / "0.mp4", seed=9)
    egocache.extract(stages=CHEAP)
    (abandoned := cache / ".egocache/abandoned").mkdir()
    before, listed = snapshot(cache), egocache.gc()
    assert len(listed.items) == 5  # three entries, a catalog and the workspace
    assert old.exists()
    assert egocache.gc(delete=True).items == listed.items
    assert not old.exists()
    assert not abandoned.exists()
    assert snapshot(cache) == before
    assert egocache.gc().items == []


def test_gc_leaves_a_live_writer_alone(cache, dataset):
    write_random_video(dataset.folder / "0.mp4", seed=9)
    egocache.extract(stages=CHEAP)
    with egocache.open().store.workspace() as workspace:
        report = egocache.gc(delete=True, old_recipes=True)
        assert (report.items, report.live_writers) == ([], 1)
        assert workspace.exists()


def test_gc_keeps_what_a_run_uses(cache, dataset):
    egocache.train_head("egoadapt", out="run", settings={**CHEAP_INPUTS, "epochs": 1, "cross_layers": 1})
    used = entry_of("colour", "clip0")
    write_random_video(dataset.folder / "0.mp4", seed=9)
    egocache.extract(stages=CHEAP, settings={"colour.offset": 1})
    unused = entry_of("colour", "clip0")
    egocache.extract(stages=CHEAP, settings={"colour.offset": 2})
    egocache.gc(delete=True)
    assert (used.exists(), unused.exists()) == (True, True)
    egocache.gc(delete=True, old_recipes=True, forget_missing_runs=True)
    assert (used.exists(), unused.exists()) == (True, False)
    shutil.rmtree("run")
    egocache.gc(delete=True, old_recipes=True)
    assert used.exists()
    egocache.gc(delete=True, old_recipes=True, forget_missing_runs=True)
    assert not used.exists()


@pytest.mark.parametrize("damage", [delete, truncate])
def test_a_damaged_recipe_is_named_and_repaired_and_loses_no_entry(cache, damage):
    before = snapshot(cache)
    damage(entry_of("loudness", "clip0").parent / "zarr.json")
    assert [found.what for found in egocache.verify().damaged] == ["loudness"]
    assert {recipe.stage for recipe in egocache.status().recipes} == {"colour", "grey"}
    egocache.gc(delete=True, old_recipes=True)
    assert egocache.extract(stages=CHEAP).computed == 0
    assert snapshot(cache) == before


def test_a_damaged_upstream_entry_is_repaired_by_the_next_extract(cache):
    before = snapshot(cache)
    flip_byte(entry_of("colour", "clip0") / "values/c.0.0")
    shutil.rmtree(entry_of("grey", "clip0"))
    assert "damaged" in egocache.extract(stages=CHEAP).failures[0]["cause"]
    assert egocache.extract(stages=CHEAP).computed == 2
    assert snapshot(cache) == before


@pytest.mark.parametrize(
    ("source", "reworded", "damaged"),
    [("whisper", 0, ["roberta"]), ("whisper", 1, []), ("whisper", 3, ["transcript"]), ("dataset", 1, ["transcript"])],
)
def test_transcribed_text_may_differ_as_it_does_between_devices(tmp_path, monkeypatch, source, reworded, damaged):
    media = write_video(tmp_path / "silence.wav", [], [(0, np.zeros(48000))], rate_hz=16000)
    rows = [{"clip": "c", "speaker": "a", "start": start, "end": start + 1} for start in range(3)]
    models = {"transcript.model": TINY_WHISPER["whisper.model"], "roberta.model": write_tiny_roberta(tmp_path / "m")}
    data = write_tables(tmp_path / "data", [{"clip": "c", "media": media}], [row | {"text": "so"} for row in rows])
    egocache.extract(data, stages=["roberta"], settings=models | {"transcript.source": source})

    def changed(rows):
        if rows.dtype.kind in "OU":
            rows = rows.astype(object)
            rows[:reworded] = "well"
        return -rows if rows.dtype.kind == "f" else rows

    change_what_is_written(monkeypatch, changed)
    assert [each.what for each in egocache.verify(recompute=1).damaged][:1] == damaged
