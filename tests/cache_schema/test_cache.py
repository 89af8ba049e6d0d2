import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import CHEAP, ROOT, STAGE_FILES, Dataset, snapshot

import egocache
from egocache.cache_schema.annotations import Boxes, Span, Utterance
from egocache.cache_schema.clip import digest_annotations
from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.sealed import write_group
from egocache.pipeline.extraction.graph import STAGES, recipe_settings
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.markers import Earlier


def test_utterances_table(cache):
    table = egocache.open(cache).utterances
    assert list(table.columns[:7]) == ["id", "clip", "speaker", "start", "end", "label", "split"]
    assert table.iloc[0].tolist()[:7] == ["clip0:a:100-700", "clip0", "a", 0.1, 0.7, 1, "train"]
    assert table.label.isna().tolist() == table.by_wearer.tolist() == [False, True, False] * 3


def test_read_gives_values_times_and_a_mask(cache):
    features = egocache.open(cache).read("colour", "clip1:a:900-1800")
    assert (features.values.shape, features.values.dtype) == ((27, 3), np.float16)
    np.testing.assert_allclose(features.times, np.arange(27, 54) / 30)
    assert features.present.tolist() == [True] * 12 + [False] * 15  # the boxes end at 1.25 s
    assert features.values[:12].all()


def test_overlapping_speakers_get_their_own_faces(dataset):
    dataset.utterances.append({"clip": "clip0", "speaker": "b", "start": 0.3, "end": 1.0, "label": 0})
    egocache.extract(dataset.save(), stages=CHEAP)
    cache = egocache.open()
    assert cache.read("grey", "clip0:a:100-700").present.tolist() == [True] * 18
    assert cache.read("grey", "clip0:b:300-1000").present.tolist() == [False] * 21


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_dataset_pads_and_masks(cache, start_method):
    data = egocache.open(cache).dataset(["loudness", "colour"], split="train")
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    (batch,) = torch.utils.data.DataLoader(data, batch_size=6, collate_fn=data.collate, **workers)
    assert batch.labels.tolist() == [1, 0] * 3
    assert batch["loudness"].valid.sum(1).tolist() == [30, 45] * 3
    assert batch["colour"].valid.sum(1).tolist() == batch.frames.sum(1).tolist() == [18, 27] * 3
    assert batch["colour"].present.sum(1).tolist() == [18, 12] * 3
    np.testing.assert_array_equal(batch["colour"].values[3], egocache.open(cache).read("colour", batch.ids[3]).values)


def test_zarr_and_xarray_read_the_same_values(cache):
    opened = egocache.open(cache)
    path = entry_path(opened.store, opened.recipe("loudness"), opened.clip("clip0"))
    ours = opened.read("loudness", "clip0:a:100-700")
    group = zarr.open_group(cache, mode="r")[path.relative_to(cache).as_posix()]
    np.testing.assert_array_equal(group["values"][:30], ours.values)
    table = xarray.open_zarr(path, consolidated=False)
    assert table["values"].dims == ("step", "feature")
    assert table.track_speaker.values.tolist() == ["a", "me", "a"]
    np.testing.assert_array_equal(table.time[table.track.values == 0], ours.times)


def test_not_extracted_is_an_error_with_the_command(cache, dataset):
    dataset.add_clip()
    egocache.ingest(dataset.save())
    opened = egocache.open(cache)
    with pytest.raises(NotExtractedError, match="egocache extract --stage whisper --cache"):
        opened.read("whisper", "clip0:a:100-700")
    with pytest.raises(NotExtractedError, match=r"clip3 \(absent.*\n.*extract --stage colour@"):
        opened.dataset(["colour"])
    assert opened.dataset(["colour"], skip_incomplete=True).clips == ["clip0", "clip1", "clip2"]
    assert egocache.extract(stages=[opened.recipe("colour").name]).computed == 1


def test_a_replaced_video_is_stale_at_once(cache, dataset):
    shutil.copyfile(dataset.folder / "0.mp4", dataset.folder / "1.mp4")
    with (dataset.folder / "1.mp4").open("ab") as file:
        file.write(b"\0" * 8)
    with pytest.raises(NotExtractedError, match="stale: video changed"):
        egocache.open(cache).read("colour", "clip1:a:100-700")


def test_recipes_coexist_and_the_latest_is_current(cache):
    first, name = egocache.open(cache), "clip0:a:100-700"
    egocache.extract(stages=[STAGE_FILES["colour"]], settings={"colour.offset": "8"})
    second = egocache.open(cache)
    np.testing.assert_allclose(second.read("colour", name).values - first.read("colour", name).values, 8, atol=0.2)
    old = first.recipe("colour").name
    np.testing.assert_array_equal(second.read(old, name).values, first.read("colour", name).values)
    assert [r.changes for r in egocache.status().recipes if r.recipe == old] == [["colour: offset 0.0 -> 8.0"]]
    egocache.use(old)
    assert egocache.open().recipe("colour").name == old


def test_ids_are_data(tmp_path):
    names = ["../../escape", "a/b", "a_b", ".", "zarr.json", "名前 x", "=1+1", "[bold]", "n" * 400]
    dataset = Dataset(tmp_path / "deep/data", clip_count=0)
    for name in names:
        dataset.add_clip(name)
    egocache.extract(dataset.save(), stages=[STAGE_FILES["loudness"]], cache="deep/cache")
    assert sorted(egocache.open("deep/cache").catalog.clips) == sorted(names)
    assert len(set(snapshot("deep/cache", ["loudness"]).values())) == 3 * len(names)
    assert sorted(path.name for path in [*tmp_path.iterdir(), *(tmp_path / "deep").iterdir()]) == [
        "cache",
        "data",
        "deep",
    ]


@pytest.mark.parametrize("fill", [lambda path: (path / "thesis.tex").write_text("mine"), write_group])
def test_a_folder_that_is_not_a_cache_is_left_alone(dataset, tmp_path, fill):
    (folder := tmp_path / "mine").mkdir()
    fill(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for command in lambda: egocache.ingest(dataset.folder, cache=folder), lambda: egocache.gc(folder, delete=True):
        with pytest.raises(InputError, match="not an egocache cache"):
            command()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_newer_format_is_refused(cache):
    write_group(cache, {"egocache": {"format": 3, "current": []}})
    with pytest.raises(InputError, match=r"format 3.*Upgrade egocache"):
        egocache.open(cache)


def test_reading_imports_nothing_heavy(cache):
    code = "import egocache, sys; egocache.open().read('grey', 'clip0:a:100-700'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "av", "pandas", "zarr"} & set(modules)


spans = st.builds(Span, st.sampled_from("ab"), st.integers(0, 9), st.integers(10, 19))


@given(st.lists(spans, unique=True, min_size=1), st.randoms())
def test_keys_ignore_order_and_labels_but_not_times(spans, random):
    def digests(spans, label):
        return digest_annotations([Utterance(span, "hi", label) for span in spans], Boxes.of(), Boxes.of())

    assert digests(spans, 1) == digests(random.sample(spans, len(spans)), None)
    assert digests(spans, 1)["spans"] != digests([spans[0]._replace(end_ms=20), *spans[1:]], 1)["spans"]


def test_format_1_opens_whole():
    """The fixture is never made again: what a release stored must open in every later one."""
    folder = ROOT / "tests/format1"
    cache = egocache.open(folder / "cache")
    assert cache.utterances.text.tolist()[:2] == ["Grüß dich", "hm"]
    assert egocache.verify(folder / "cache").damaged == []
    with np.load(folder / "expected.npz") as expected:
        for stage in "loudness", "colour", "sundry":
            features = [cache.read(stage, name) for name in cache.utterances.id]
            for part in "values", "times", "present":
                found = np.concatenate([getattr(each, part) for each in features])
                np.testing.assert_array_equal(found, expected[f"{stage}.{part}"])
        sundry = cache.read("sundry", cache.utterances.id[0])
        assert (sundry.values.shape, sundry.extras["text"].tolist()) == ((1, 2, 3), ["GRÜSS DICH"])
        egocache.evaluate(folder / "run", split="train", cache=folder / "cache", predictions="scores.csv")
        scores = np.loadtxt("scores.csv", delimiter=",", skiprows=1, usecols=2)
        np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)


def test_format_2_opens_whole():
    """Its clip is turned, has HDR pictures, and takes its sound from a track of another file."""
    folder = ROOT / "tests/format2/cache"
    cache = egocache.open(folder)
    assert (cache.store.state().format, cache.catalog.notices) == (2, ["The data is synthetic."])
    assert egocache.verify(folder).damaged == []
    assert [cache.read(stage, "a:a:0-1000").values.tolist() for stage in ("heard", "seen")] == [[[1, 1]], [[2, 2]]]


def test_every_stored_default_recipe_can_still_be_made():
    """A stage's stored settings must parse to themselves, or `extract --for RUN` and `STAGE@KEY` would refuse them."""
    for name, stored in json.loads((ROOT / "tests/format1/stages.json").read_text()).items():
        stage = STAGES.find(name)
        settings = recipe_settings(stage.Settings.parse(Earlier.values_in(stage.Settings) | stored["settings"], name))
        assert {"version": stage.version, "settings": settings} == stored
