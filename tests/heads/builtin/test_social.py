import shutil
from collections import Counter
from pathlib import Path

import fabricated
import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, write_tables

import egocache
from egocache import View
from egocache.cache_schema.annotations import Span
from egocache.cache_schema.dataset import Example, Item, collate
from egocache.cache_schema.views import Turns
from egocache.heads import batching
from egocache.heads.builtin.social import Social
from egocache.heads.conversation import TurnTaking
from egocache.heads.runs.run import Run
from egocache.heads.training.overconfidence import swap_shares
from egocache.heads.training.setup import set_up
from egocache.support.errors import InputError

HINT = str(ROOT / "tests/stages/hint.py")
QUICK = {"epochs": 8, "learning_rate": 0.01, "members": 2}


@pytest.fixture(scope="module")
def _answers(tmp_path_factory):
    """Conversations with no media, in which an utterance is for whoever spoke before it."""
    folder, rng = tmp_path_factory.mktemp("answers"), np.random.default_rng(0)
    clips = [{"clip": f"c{index}", "split": "train" if index < 5 else "val", "wearer": "w"} for index in range(6)]
    utterances = []
    for clip in clips:
        speakers = [["a", "b", "w"][index] for index in rng.integers(1, 3, 150).cumsum() % 3]
        for second, (before, speaker) in enumerate(zip(["", *speakers], speakers, strict=False)):
            label = "" if speaker == "w" else int(before == "w")
            times = {"start": 2 * second, "end": 2 * second + 1.5}
            utterances.append({"clip": clip["clip"], "speaker": speaker, **times, "text": label, "label": label})
    egocache.ingest(write_tables(folder / "data", clips, utterances), cache=folder / "cache")
    return folder / "cache"


@pytest.fixture
def answers(_answers, tmp_path):
    return shutil.copytree(_answers, tmp_path / "cache")


def test_it_learns_from_turns_alone_and_says_so(answers):
    val = egocache.train_head("social", settings=QUICK).val
    assert val.inputs == {}
    assert val.map > 99
    assert val.calibration_error < 0.05


def test_final_epochs_train_on_the_tuning_split_too(answers, monkeypatch):
    rows, loss = [], Social.loss
    monkeypatch.setattr(Social, "loss", lambda self, batch: rows.extend(batch.ids) or loss(self, batch))
    egocache.train_head("social", settings={"epochs": 1, "final_epochs": 2})
    setup = set_up("social", egocache.open(), {}, 0, False)
    assert Counter(rows) == {e.id: 3 for e in setup.training.examples} | {e.id: 2 for e in setup.tuning.examples}


def test_it_takes_the_streams_that_a_cache_has_and_can_do_without_them(learnable):
    settings = {"audio": "loudness", "gaze": "grey", **QUICK, "epochs": 30, "patience": 30}
    val = egocache.train_head("social", out="run", settings=settings).val
    assert set(val.inputs) == {"audio", "gaze"}
    assert 65 < egocache.evaluate("run", without=["gaze"]).map < val.map
    with pytest.raises(InputError, match="can do without are: audio, gaze"):
        egocache.evaluate("run", without=["text"])


def test_it_learns_from_words_with_no_backbone(answers):
    table = pd.read_csv(Path(egocache.open().clip("c0").source, "utterances.csv"), dtype=str, keep_default_na=False)
    table["label"] = np.where(table.label == "", "", np.random.default_rng(0).choice(["0", "1"], len(table)))
    table["text"] = np.where(table.label == "1", "Is it?", "It is.")
    clips = [{"clip": clip.id, "split": clip.split, "wearer": "w"} for clip in egocache.open().catalog.clips.values()]
    egocache.ingest(write_tables(Path("asked").absolute(), clips, table.to_dict("records")), cache="other")
    assert egocache.train_head("social", settings=QUICK, cache="other").val.map > 99
    assert egocache.train_head("social", settings=QUICK | {"words": False}, cache="other").val.map < 70


def test_it_says_when_clips_have_no_turn_by_the_wearer(answers, tmp_path, caplog):
    egocache.train_head("social", settings={"epochs": 1, "final_epochs": 0})
    assert "wearer" not in caplog.text
    fabricated.build(
        tmp_path / "silent", turns=[turn for turn in fabricated.TURNS if turn[0] != "me"], stages=["roberta"]
    )
    for head, settings in ("social", {"text": None}), ("sicnet", {"visual": False}):
        caplog.clear()
        egocache.train_head(head, settings=settings | {"epochs": 1}, cache=tmp_path / "silent/cache")
        assert "reads the wearer's turns, and 3 of 3 clips have none: clip0" in caplog.text


def test_turn_taking_measures_a_known_exchange():
    spans = [Span("b", 0, 4000), Span("w", 5000, 8000), Span("b", 8200, 8500), Span("a", 9000, 11_000)]
    item = Item(Example("c", spans[-1], 1), {"turns": Turns(spans, "w").before(spans[-1], 8)})
    taking = TurnTaking.of(collate([item])["turns"])
    assert taking.is_there[0].tolist() == [True, True, True, False, False, False]
    wearer, other = taking.people[0, 1], taking.people[0, 2]
    assert wearer[0].item() ** 2 == pytest.approx(np.exp(-1) - np.exp(-4))  # talk from 4 to 1 s ago, over a 1 s memory
    assert (3 * torch.stack([wearer[20:22], other[20:22]])).sinh().ravel().tolist() == pytest.approx([1, 1, 0.5, 5])
    assert (wearer[23:25].tolist(), other[23:25].tolist()) == ([0, 1], [1, 0])  # b spoke last; the wearer had the floor


@pytest.mark.parametrize("batch_size", [64, 1])
def test_features_that_memorised_their_training_rows_do_not_mislead_the_head(answers, batch_size):
    tuning = set_up("social", egocache.open(), {}, 0, False).tuning.clips
    memorised = ",".join(sorted({f"c{index}" for index in range(5)} - set(tuning)))
    egocache.extract(stages=[HINT], settings={"hint.memorised": memorised})
    settings = {**QUICK, "lips": "hint", "epochs": 2, "final_epochs": 0, "modality_dropout": 0}
    settings |= {"batch_size": 1, "epochs": 1, "learning_rate": 0.001} if batch_size == 1 else {}
    setup = set_up("social", egocache.open(), settings, 0, False)
    assert swap_shares(setup.training, setup.tuning)["lips"] > 0.7
    misled = egocache.train_head("social", settings=settings | {"swap_overconfident": False})
    guarded = egocache.train_head("social", settings=settings)
    assert guarded.val.map > misled.val.map + 5
    assert "elsewhere" in Run(guarded.run).seen.clips


def test_batches_from_memory_equal_those_read_from_disk(learnable, monkeypatch):
    views = {"colour": View(window_s=1, people="all", rate_hz=5), "grey": View(window_s=0.7)}
    data = egocache.open().dataset(["loudness", "colour", "grey"], view=views, turns=4, unknown_speakers=True)
    loaded, rows = batching.in_memory_if_small(data, torch.device("cpu")), [40, 0, 3, 77, 12]
    found, expected = loaded.batch(rows), data.collate([data[row] for row in rows])
    assert found.ids == expected.ids
    parts = [[b.labels, b.frames, *map(vars, b.streams.values())] for b in (found, expected)]
    torch.testing.assert_close(*parts, rtol=0, atol=0)
    monkeypatch.setattr(batching, "_MOST_HOST_BYTES", 1000)
    assert batching.in_memory_if_small(data, torch.device("cpu")) is data


def test_means_in_memory_keep_their_precision_after_utterances_with_nothing_to_average(learnable, monkeypatch):
    data = egocache.open().dataset(["colour"], view=View(pool="mean"), unknown_speakers=True)
    data = data.subset(sorted(data.examples, key=lambda example: data.read("colour", example).present.any()))
    assert (data[0].features["colour"].values.dtype, data[-1].features["colour"].values.dtype) == ("float16", "float32")
    monkeypatch.setattr(batching, "_CHUNK_UTTERANCES", 1)
    loaded = batching.in_memory_if_small(data, torch.device("cpu")).batch(list(range(len(data))))
    assert loaded["colour"].values.equal(data.collate(list(data))["colour"].values)
