import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from learnable import interrupt_in_round
from support import CHEAP, CHEAP_INPUTS, TINY_WHISPER, run_cli, run_json

import egocache
from egocache.cache_schema.leaks import tuning_groups
from egocache.heads.batching import bucket
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import fit_platt
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.heads.training import train as training
from egocache.support.errors import InputError, NotExtractedError

SMALL = {**CHEAP_INPUTS, "width": 16, "cross_layers": 1, "epochs": 3, "learning_rate": 0.01}


def train(out="run", seed=0, **settings):
    """On a CPU, where a seed gives the same weights to the last bit."""
    return egocache.train_head("egoadapt", out=out, seed=seed, settings=SMALL | settings, device="cpu")


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


def copy_of_tables(tmp_path, edit):
    """The learnable dataset's tables, edited, with its media where it is."""
    source = Path(egocache.open().clip("clip0").source)
    tables = {name: pd.read_csv(source / f"{name}.csv", dtype=str) for name in ("clips", "utterances", "boxes")}
    tables["clips"]["media"] = [source / name for name in tables["clips"]["media"]]
    edit(tables)
    (tmp_path / "edited").mkdir()
    for name, table in tables.items():
        table.to_csv(tmp_path / f"edited/{name}.csv", index=False)
    return tmp_path / "edited"


def test_it_learns_and_evaluate_agrees(learnable):
    trained = train(epochs=15)
    assert trained.val.map > 90
    assert trained.val.accuracy > 80
    result = run_json("evaluate", "run", "--split", "val", "--predictions", "scores.csv")
    table = pd.read_csv("scores.csv")
    assert list(table.columns) == ["id", "label", "score"]
    assert result["map"] == trained.val.map == mean_average_precision(table.label, table.score)
    rows = {(score["unit"], score["unknown_speakers"]): score["rows"] for score in result["scores"]}
    assert (rows["utterance", False], rows["utterance", True]) == (len(table), 26) == (24, 26)
    assert rows["face frame", True] == rows["face frame", False] < rows["frame", False] == rows["frame", True] - 12


def test_a_run_folder_is_whole(learnable):
    run = Path(train(out=None).run)
    assert run == Path("runs/egoadapt-001")
    assert json.loads((run / "config.json").read_text())["settings"]["focal_alpha"] == 0.25
    assert Run(run).recipes["lips"].key == egocache.open().recipe("colour").key
    assert [json.loads(line)["epoch"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3]


def test_the_masked_share_counts_the_tuning_split_too(learnable, tmp_path, caplog):
    tuning = min(tuning_groups(egocache.open().catalog))

    def hide_its_faces(tables):
        tables["boxes"] = tables["boxes"][tables["boxes"]["clip"] != tuning]

    egocache.extract(copy_of_tables(tmp_path, hide_its_faces), stages=CHEAP)
    with caplog.at_level("INFO", "egocache"):
        train(epochs=1)
    assert f"{(12 + 6) / 84:.0%} of it is masked" in caplog.text  # a whole clip, and the others' last utterances


def test_a_seed_reproduces_a_run(learnable):
    assert weights(train("a").run) == weights(train("b").run) != weights(train("c", seed=1).run)


def test_an_interrupted_run_resumes_exactly(learnable, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            train(seed=3)
    with pytest.raises(InputError, match="has not finished") as error:
        egocache.evaluate("run")
    first = egocache.open().recipe("colour").name
    egocache.extract(stages=CHEAP, settings={"colour.offset": 8})  # the run keeps the recipes that it began with
    resumed = run_cli(*shlex.split(str(error.value).partition("with: egocache")[2]))
    assert "Resuming after epoch 1" in resumed.stderr
    egocache.extract(stages=CHEAP)
    assert Run("run").recipes["lips"].name == first
    assert weights("run") == weights(train("whole", seed=3).run)


def test_another_run_or_folder_is_never_overwritten(learnable):
    before = weights(train().run)
    with pytest.raises(InputError, match="holds a run with other epochs"):
        train(epochs=4)
    with pytest.raises(InputError, match="is not a run"):
        train(out="cache")
    assert weights(train().run) == before


def test_val_labels_do_not_reach_training(learnable, tmp_path):
    def flip_val(tables):
        rows = tables["utterances"]["clip"].isin(["clip7", "clip8"])
        tables["utterances"].loc[rows, "label"] = tables["utterances"].label[rows].map({"0": "1", "1": "0"})

    before = train("before")
    egocache.ingest(copy_of_tables(tmp_path, flip_val))
    after = train("after")
    assert weights(after.run) == weights(before.run)
    assert after.val.accuracy == pytest.approx(100 - before.val.accuracy)


def test_training_clips_under_new_names_are_not_scored_as_val(learnable, tmp_path):
    def rename(tables):
        for table in tables.values():
            table["clip"] = "new-" + table["clip"]
        tables["clips"]["split"] = "val"

    train()
    egocache.extract(copy_of_tables(tmp_path, rename), needed_by="run", cache="other")
    with pytest.raises(InputError, match=r"new-clip0 \(the same video\)"):
        egocache.evaluate("run", cache="other")
    assert egocache.evaluate("run", split="train").utterances == 84


def test_a_group_in_both_splits_is_refused(learnable, tmp_path):
    egocache.ingest(copy_of_tables(tmp_path, lambda tables: tables["clips"].insert(1, "group", list("abcdefgah"))))
    with pytest.raises(InputError, match=r"clip7 \(group a\)"):
        train()


def test_a_run_keeps_its_recipes_when_the_cache_moves_on(learnable):
    trained = train()
    egocache.extract(stages=CHEAP, settings={"colour.offset": 500})
    assert egocache.evaluate("run").scores == trained.val.scores


def test_incomplete_clips_are_refused_unless_skipped(learnable, tmp_path):
    def move_a_box(tables):
        tables["boxes"].loc[tables["boxes"].index[-1], "x"] = "17"

    train()
    egocache.ingest(copy_of_tables(tmp_path, move_a_box))
    with pytest.raises(NotExtractedError, match=r"(?s)clip8 \(stale: face boxes changed\).*extract --for run"):
        egocache.evaluate("run")
    partial = egocache.evaluate("run", skip_incomplete=True)
    assert (partial.coverage, partial.skipped_clips) == (0.5, ["clip8"])


def test_whisper_alone_is_enough_by_the_command_that_the_error_gives(dataset):
    egocache.extract(dataset.folder, stages=["whisper"], settings=TINY_WHISPER)
    with pytest.raises(
        NotExtractedError, match="egocache extract --stage whisper-noisy --stage clip --stage sixdrepnet"
    ) as error:
        egocache.train_head("egoadapt", settings={"epochs": 1})
    trained = run_json(*shlex.split(str(error.value).splitlines()[-1])[1:])
    assert list(Run(trained["run"]).recipes) == ["audio"]


def test_the_adaptive_threshold_follows_equation_16_on_training_rows(learnable, tmp_path):
    def hide_val_faces(tables):
        tables["boxes"] = tables["boxes"][~tables["boxes"]["clip"].isin(["clip7", "clip8"])]

    egocache.extract(copy_of_tables(tmp_path, hide_val_faces), stages=CHEAP)
    scorer = Run(train(vmma_threshold="adaptive", vmma_k=2, epochs=1).run).load()
    shares = np.array([1] + [0] * 11)  # in every clip, the last utterance has no face
    assert scorer.head.threshold.item() == pytest.approx(shares.mean() + 2 * shares.std())


def test_an_input_of_the_wrong_layout_is_refused(learnable):
    with pytest.raises(InputError, match=r"cannot be the 'audio'.*30 steps a second, and 50"):
        train(audio="colour")
    with pytest.raises(InputError, match=r"cannot be the 'noisy_audio'.*axes"):
        train(psa=True, noisy_audio="loudness")


def test_calibration_recovers_true_probabilities():
    generator = torch.Generator().manual_seed(0)
    true_logits = 2 * torch.randn(20_000, generator=generator)
    labels = torch.bernoulli(true_logits.sigmoid(), generator=generator)
    assert fit_platt((true_logits - 1.1) / 3, labels) == pytest.approx((3, 1.1), abs=0.1)
    assert fit_platt(true_logits / 3 + 1, labels, may_sharpen=False) == pytest.approx((1, -1), abs=0.05)


@given(st.lists(st.integers(1, 20_000), min_size=1, max_size=200), st.integers(1, 9), st.booleans())
def test_buckets_hold_every_utterance_once(lengths, batch_size, shuffle):
    batches = bucket(lengths, batch_size, np.random.default_rng(0) if shuffle else None)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(1 <= len(batch) <= batch_size for batch in batches)
    assert all(len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= 8192 for batch in batches)


def test_buckets_waste_little_on_padding():
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 4000).astype(int) + 1
    padded = sum(len(batch) * lengths[batch].max() for batch in bucket(lengths, 16, np.random.default_rng(1)))
    assert padded < 1.25 * lengths.sum()


def test_larger_pools_pad_less():
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 8000).astype(int) + 1
    buckets = bucket(lengths, 16, np.random.default_rng(1), pool_batches=128)
    assert sum(len(batch) * lengths[batch].max() ** 2 for batch in buckets) < 1.25 * np.square(lengths).sum()


def test_mixed_precision_is_for_training_alone(learnable, monkeypatch):
    monkeypatch.setattr(
        training, "training_dtype", lambda device, is_mixed: torch.bfloat16 if is_mixed else torch.float32
    )
    seen = set()

    def note(module, arguments, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad == module.training:
            seen.add((module.training, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        mixed = train("mixed")
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}
    assert mixed.val.map == pytest.approx(train("plain", mixed_precision=False).val.map, abs=3)
