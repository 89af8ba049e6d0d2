"""Export to HDF5, and import of features computed elsewhere."""

import json
import pickle
from pathlib import Path
from urllib.parse import quote

import h5py
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHEAP, ROOT, Dataset, write_random_video, write_tables

import egocache
from egocache.cache_schema.annotations import Span
from egocache.cache_schema.leaks import seen_in
from egocache.cache_schema.store import Store
from egocache.cache_schema.timing import frames_of
from egocache.exchange import hdf5
from egocache.exchange.importing import import_features
from egocache.exchange.importing.arrays import overlapping
from egocache.support.errors import InputError, NotExtractedError

AVERAGE = str(ROOT / "examples/average.py")
CLIPS = ["plain", "a/b", "../会议 100%", "val"]


def export(out="out.h5", stages=(), splits=(), skip_incomplete=False, cache="cache"):
    return hdf5.export_hdf5(egocache.open(cache), Path(out), stages, splits, skip_incomplete)


def bring(path, stage="mine", rate_hz=None, cache="cache"):
    return import_features(Store(cache), Path(path), stage, rate_hz)


def ingest_tables(shift_s=0):
    """Clips with no media, each with the wearer's utterance and four labelled ones of 1 s. The first may move."""
    clips = [{"clip": clip, "split": "val" if clip == "val" else "train", "wearer": "me"} for clip in CLIPS]
    rows = [
        {"clip": clip, "speaker": "a" if t else "me", "start": t, "end": t + 1, "label": t % 2 if t else ""}
        for clip in CLIPS
        for t in range(5)
    ]
    rows[1]["start"] += shift_s
    egocache.ingest(write_tables(Path("tables"), clips, rows))


@pytest.fixture
def arrays():
    """For each labelled utterance of ./cache, ten steps that give its label away."""
    ingest_tables()
    rng = np.random.default_rng(0)
    return {u.id: rng.normal(4 * u.label, 1, (10, 3)).astype("f4") for u in labelled().itertuples()}


def labelled():
    return egocache.open().utterances.dropna()


def as_hdf5(arrays, name="features.h5"):
    with h5py.File(name, "w") as file:
        for key, array in arrays.items():
            file[key.replace("../", "..%2F").replace("100%", "100%25")] = array
    return name


def as_folder(arrays):
    Path("npy").mkdir()
    for key, array in arrays.items():
        np.save(f"npy/{quote(key, safe='').replace('.', '%2E')}.npy", array)
    return "npy"


def conditions(stage="mine"):
    (status,) = (each for each in egocache.status().recipes if each.stage == stage and each.current)
    return {problem.clip: problem.condition for problem in status.problems}


def test_an_export_holds_what_the_cache_reads_and_round_trips(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "PIECE_STEPS", 7)
    dataset = Dataset(tmp_path / "data", clip_count=1)
    name = dataset.add_clip("a/../会议")
    for speaker, start in ("a", 0.5), ("b", 0.2):  # one person's utterances overlap, and two people's steps interleave
        dataset.utterances.append({"clip": name, "speaker": speaker, "start": start, "end": 1.5, "label": 1})
    for row in dataset.utterances:
        row["text"] = f"naïve {row['start']}"
    egocache.extract(
        dataset.save(), stages=[*CHEAP, "transcript", "landmark-pose"], settings={"loudness.wearer": False}
    )
    cache, report = egocache.open(), export()
    assert (report.clips, report.utterances, len(report.recipes)) == (2, 8, 6)

    egocache.ingest(dataset.folder, cache="other")
    with h5py.File("out.h5") as file:
        assert file["utterances/id"].asstr()[:].tolist() == cache.utterances.id.tolist()
        assert file["utterances/label"][:].tolist() == cache.utterances.label.fillna(-1).tolist()
        for stage in cache.stages:
            group = file["stages"][stage]
            assert json.loads(group.attrs["recipe"])["settings"] == cache.recipe(stage).settings
            assert bring("out.h5", stage, cache="other").imported == 2
            other = egocache.open("other")
            for row, (first, stop) in zip(cache.utterances.itertuples(), group["slices"], strict=True):
                if stage == "loudness" and row.by_wearer:
                    assert (first, stop) == (-1, -1)
                    with pytest.raises(NotExtractedError):
                        other.read(stage, row.id)
                    continue
                original, copy = cache.read(stage, row.id), other.read(stage, row.id)
                np.testing.assert_equal(vars(copy), vars(original))
                columns = {"values": original.values, "time": original.times, "present": original.present}
                for column, expected in (columns | original.extras).items():
                    stored = group["steps"][column]
                    np.testing.assert_array_equal(
                        (stored.asstr() if stored.dtype == "O" else stored)[first:stop], expected
                    )

    write_random_video(dataset.folder / "0.mp4", seed=9)
    report = bring("out.h5", "colour", cache="other")
    assert report.failures == {"clip0": "out.h5 was exported when the clip had other media"}


def test_export_refuses_gaps_and_other_files_and_survives_interruption(arrays, monkeypatch):
    bring(as_hdf5({key: array for key, array in arrays.items() if not key.startswith("val")}), rate_hz=10)
    with pytest.raises(NotExtractedError, match=r"(?s)clip val.*--skip-incomplete"):
        export()
    assert export(skip_incomplete=True).skipped_clips == ["val"]
    with pytest.raises(InputError, match="Did you mean 'train'"):
        export(splits=["trian"])
    assert export(splits=["train"]).clips == 3
    with pytest.raises(InputError, match="not egocache's own"):
        export("tables/clips.csv", splits=["train"])

    def interrupt(*_):
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    monkeypatch.setattr("egocache.cache_schema.entry.Entry.read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(splits=["train"])
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_what_an_upstream_recipe_was_fitted_on_survives_the_round_trip(arrays):
    bring(as_hdf5(arrays), rate_hz=10)
    export()
    cache = egocache.open()
    fitted = msgspec.structs.replace(
        cache.recipe("mine"), stage="tuned", fitted_on=seen_in(cache.catalog, [cache.clip("val")])
    )
    with h5py.File("out.h5", "r+") as file:
        recipe = msgspec.structs.replace(cache.recipe("mine"), upstream={"tuned": fitted})
        file["stages/mine"].attrs["recipe"] = msgspec.json.encode(recipe).decode()
    bring("out.h5", "once")
    with pytest.raises(InputError, match="was imported from"):
        export()
    export("again.h5", ["once"])
    bring("again.h5", "twice")
    assert egocache.open().recipe("twice").fitted_on == fitted.fitted_on
    with pytest.raises(InputError, match="overlaps the training data"):
        egocache.train_head(AVERAGE, settings={"features": "twice"})


@pytest.mark.parametrize("save", [as_hdf5, as_folder])
def test_arrays_named_by_utterance(arrays, save):
    first = "a/b:a:1000-2000"
    arrays[first][2] = np.nan
    report = bring(save(arrays | {"notes": np.zeros(2)}), rate_hz=10)
    assert (report.imported, report.failed, report.ignored) == (4, 0, ["notes"])
    cache = egocache.open()
    for name, array in arrays.items():
        np.testing.assert_array_equal(cache.read("mine", name).values, np.nan_to_num(array))
    features = cache.read("mine", first)
    assert np.flatnonzero(~features.present).tolist() == [2]
    np.testing.assert_allclose(features.times, 1 + np.arange(10) / 10)
    with pytest.raises(NotExtractedError):
        cache.read("mine", "plain:me:0-1000")


def test_vectors_need_no_rate_and_keep_half_precision(arrays):
    bring(as_hdf5({name: array[0].astype("f2") for name, array in arrays.items()}))
    features = egocache.open().read("mine", "plain:a:2000-3000")
    assert (features.values.shape, features.values.dtype, features.times.tolist()) == ((1, 3), "f2", [2])


def test_arrays_named_by_clip_are_cut_by_time_and_masked_past_their_end(arrays):
    report = bring(as_folder({clip: np.arange(18 if clip == "val" else 25) for clip in CLIPS}), rate_hz=5)
    cache = egocache.open()
    features = cache.read("mine", "plain:a:2000-3000")
    assert features.values[:, 0].tolist() == [10, 11, 12, 13, 14]
    np.testing.assert_allclose(features.times, features.values[:, 0] / 5, rtol=1e-6)
    assert cache.read("mine", "val:a:3000-4000").present.tolist() == [True] * 3 + [False] * 2
    assert [warning.split(",")[0] for warning in report.warnings] == ["clip val: its array ends at 3.6 s"]


def test_a_wrong_rate_for_a_clips_array_is_noticed(tmp_path):
    """The video lasts 2 s, and the other clips' last utterances end at 5 s."""
    egocache.ingest(Dataset(tmp_path / "data", clip_count=1).folder)
    ingest_tables()
    file = as_hdf5({"clip0": np.zeros(100), "plain": np.zeros(250)})
    assert not bring(file, rate_hz=50).warnings
    with pytest.raises(InputError, match=r"'clip0' lasts 4.0 s at 25 Hz, and its clip 2.0 s"):
        bring(file, rate_hz=25)
    (warning,) = bring(as_hdf5({"plain": np.zeros(250)}), rate_hz=25).warnings
    assert "ends at 10.0 s, and its last utterance at 5.0 s" in warning


@given(st.integers(0, 10**8), st.integers(1, 10**5))
def test_steps_are_cut_as_frames_are(start_ms, length_ms):
    assert overlapping(Span("a", start_ms, start_ms + length_ms), 30) == frames_of(start_ms, start_ms + length_ms)


def test_a_clip_that_lacks_an_utterance_is_not_ready(arrays):
    del arrays["plain:a:3000-4000"]
    report = bring(as_hdf5({key: array for key, array in arrays.items() if not key.startswith("val")}), rate_hz=10)
    assert (report.imported, report.absent) == (2, ["val"])
    assert "has no array for plain:a:3000-4000" in report.describe()
    assert conditions() == {"plain": "failed", "val": "absent"}
    with pytest.raises(NotExtractedError, match="plain:a:3000-4000"):
        egocache.open().dataset(["mine"], "train")


def test_imported_features_train_and_are_kept_up_like_any_others(arrays):
    recipe = bring(as_hdf5(arrays), rate_hz=10).recipe
    moved = bring(Path("features.h5").rename("moved.h5"), rate_hz=10)
    assert (moved.recipe, moved.imported, moved.reused, moved.undo) == (recipe, 0, 4, None)

    ingest_tables(shift_s=0.1)
    assert conditions() == {"plain": "stale"}
    with pytest.raises(InputError, match=r"egocache import \S+moved.h5 --stage mine --rate-hz 10"):
        egocache.extract(stages=[recipe])
    for remove, count in ([], 0), (["plain"], 1):  # they cannot be made again, so they must be named
        assert sum(i.path.startswith("features/mine") for i in egocache.gc(delete=True, remove=remove).items) == count
    ingest_tables()
    assert bring("moved.h5", rate_hz=10).imported == 1

    next(Path("cache/features/mine").glob("*/*/values/c.*")).write_bytes(bytes(480))
    assert len(egocache.verify().damaged) == 1
    assert bring("moved.h5", rate_hz=10).imported == 1
    assert not egocache.verify(recompute=2).damaged
    trained = egocache.train_head(AVERAGE, settings={"features": "mine", "epochs": 5, "learning_rate": 0.05})
    assert trained.val.map == 100

    changed = bring(as_hdf5({key: array + 1 for key, array in arrays.items()}, "moved.h5"), rate_hz=10)
    assert changed.recipe != recipe
    assert recipe in changed.undo


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({}, {"rate_hz": None}, "steps per second with --rate-hz"),
        ({}, {"rate_hz": 50}, "has 10 steps, but 1 s at 50 Hz is 50"),
        ({}, {"rate_hz": float("nan")}, "a rate above 0"),
        ({}, {"stage": "../up"}, "letters, digits"),
        ({"val:a:4000-5000": np.full((10, 3), np.inf)}, {}, "not finite"),
        ({"val:a:4000-5000": np.full((10, 3), 1e300)}, {}, "not finite"),
        ({"val:a:4000-5000": np.zeros((10, 4))}, {}, "several sizes"),
        ({"val:a:4000-5000": np.zeros((10, 3, 2))}, {}, r"shape \[10, 3, 2\]"),
        ({"val:a:4000-5000": np.full((10, 3), b"x")}, {}, "Only real numbers"),
        ({"val:a:4000-5000": h5py.Empty("f4")}, {}, "does not itself hold"),
        ({"val": np.zeros((50, 3))}, {}, "Use one kind"),
    ],
)
def test_a_fault_anywhere_in_the_file_changes_nothing(arrays, extra, options, message):
    with pytest.raises(InputError, match=message):
        bring(as_hdf5(arrays | extra), **{"rate_hz": 10} | options)
    assert not Path("cache/features").exists()


def test_files_that_are_not_features_are_refused(arrays):
    with pytest.raises(InputError, match=r"no array named after.*such as"):
        bring(as_hdf5({"x": np.zeros(3)}))
    with pytest.raises(InputError, match="cannot be read as HDF5"):
        bring("tables/clips.csv")
    for options in {}, {"chunks": (7, 2)}, {"chunks": (7, 2), "compression": "gzip"}:
        with h5py.File("unfinished.h5", "w") as file:
            file.create_dataset("plain", (50, 3), "f4", **options)[: 10 if options else 0] = 1
        with pytest.raises(InputError, match="never written in full"):
            bring("unfinished.h5", rate_hz=10)
        with h5py.File("unfinished.h5", "r+") as file:
            file["plain"][:] = 1
        assert bring("unfinished.h5", rate_hz=10).imported == 1


class LeavesATrace:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_nothing_is_unpickled(arrays):
    folder = Path(as_folder({"plain": np.array([LeavesATrace()])}))
    for content in (folder / "plain.npy").read_bytes(), pickle.dumps(LeavesATrace()), b"":
        (folder / "plain.npy").write_bytes(content)
        with pytest.raises(InputError, match=r"plain\.npy is not a whole array of numbers"):
            bring(folder, rate_hz=10)
    assert not Path("unpickled").exists()


def test_an_edited_export_is_refused(arrays):
    bring(as_hdf5(arrays), rate_hz=10)
    export()
    with h5py.File("out.h5", "r+") as file:
        file["stages/mine/tracks/stop"][0] = 10**9
    with pytest.raises(InputError, match="damaged or was edited"):
        bring("out.h5", "again")
