import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import cosines, write_tables
from tiny_roberta import write_tiny_roberta

import egocache
from egocache.cache_schema.leaks import tuning_groups
from egocache.finetuning.classifier import Classifier, FineTuneSettings
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.heads.training.setup import set_up
from egocache.support.errors import InputError

SPLITS = {"g0": "train", "g1": "train", "g2": "train", "g3": "val"}


def write_dialogues(folder, splits=SPLITS):
    """An utterance is to the wearer when its speaker goes on, which the four marks alone cannot show."""
    rows = []
    for clip in splits:
        rng = np.random.default_rng(list(clip.encode()))
        for index in range(32):
            first, second = rng.choice(["a", "b"], 2)
            start = 20 * index
            rows.append({"clip": clip, "speaker": first, "start": start, "end": start + 1, "text": "so", "label": ""})
            reply = {"speaker": second, "start": start + 1, "end": start + 2, "label": int(first == second)}
            rows.append({"clip": clip, "text": "well", **reply})
    return write_tables(folder, [{"clip": c, "split": split, "wearer": "me"} for c, split in splits.items()], rows)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a cache, and weights fine-tuned on it; and the settings and the report."""
    folder = tmp_path_factory.mktemp("finetune")
    model = write_tiny_roberta(folder / "start")
    settings = {
        "model": str(model),
        "context_s": 5,
        "epochs": 2,
        "batch_size": 8,
        "dropout": 0.05,
        "new_learning_rate": 0.05,
    }
    egocache.ingest(write_dialogues(folder / "data"), cache=folder / "cache")
    return (
        folder,
        settings,
        egocache.finetune("roberta", folder / "out", settings=settings, cache=folder / "cache", device="cpu"),
    )


@pytest.fixture
def weights(finished):
    """With ./cache."""
    shutil.copytree(finished[0] / "cache", "cache")
    return str(shutil.copytree(finished[0] / "out", "weights"))


def test_the_stage_gives_what_was_learned_with_the_settings_of_training(finished, weights):
    assert finished[2].tuning_map == 100
    assert json.loads(Path(weights, "finetune.json").read_text())["history"][-1]["loss"] < 0.4
    egocache.extract(stages=["roberta"], settings={"roberta.model": weights})
    cache = egocache.open()
    assert cache.recipe("roberta").settings["context_s"] == 5
    val = cache.utterances.query("split == 'val'").dropna(subset="label")
    values, labels = np.concatenate([cache.read("roberta", name).values for name in val.id]), val.label.to_numpy(bool)
    assert mean_average_precision(labels, cosines(values, values[labels][0])) == 100
    with pytest.raises(InputError, match="fine-tuned with context_s=5"):
        egocache.extract(stages=["roberta"], settings={"roberta.model": weights, "roberta.context_s": 10})


def test_the_weights_are_a_plain_transformers_model(weights):
    model, report = transformers.RobertaModel.from_pretrained(
        weights, add_pooling_layer=False, output_loading_info=True
    )
    assert not any(report.values())
    assert model.embeddings.word_embeddings.num_embeddings == 50265 + 4


def test_what_the_weights_saw_cannot_be_scored(tmp_path, weights):
    moved = write_dialogues(tmp_path / "moved", {"new0": "train", "new1": "train", "g0": "val"})
    egocache.extract(moved, stages=["roberta"], settings={"roberta.model": weights}, cache="other")
    assert egocache.open("other").recipe("roberta").fitted_on.clips == ["g0", "g1", "g2"]
    with pytest.raises(InputError, match=r"overlaps the training data.*g0"):
        egocache.train_head("sicnet", settings={"visual": False}, cache="other")
    with pytest.raises(InputError, match=r"overlaps the training data.*g0"):
        egocache.finetune("roberta", "again", settings={"model": weights}, cache="other")


def test_a_head_never_tunes_on_groups_that_the_weights_learned(tmp_path, weights):
    """Without the fine-tuning's own tuning group, another one takes its place."""
    (held_out,) = tuning_groups(egocache.open().catalog)
    fewer = write_dialogues(tmp_path / "fewer", {clip: s for clip, s in SPLITS.items() if clip != held_out})
    egocache.extract(fewer, stages=["roberta"], settings={"roberta.model": weights}, cache="other")
    other = egocache.open("other")
    assert tuning_groups(other.catalog)
    assert not len(set_up("sicnet", other, {"visual": False}, 0, False).tuning)


def test_it_resumes_exactly_and_learns_from_training_groups_alone(finished, weights, monkeypatch):
    forward, sizes = Classifier.forward, []

    def interrupted(self, contexts):
        if self.training:
            sizes.append(len(contexts))
            if len(sizes) == 11:
                raise KeyboardInterrupt
        return forward(self, contexts)

    monkeypatch.setattr(Classifier, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        egocache.finetune("roberta", "out", settings=finished[1], device="cpu")
    with pytest.raises(InputError, match="has no config"):
        egocache.extract(stages=["roberta"], settings={"roberta.model": "out"})
    Path("out/tokenizer.json").write_text("mine")
    with pytest.raises(InputError, match=r"would replace out/tokenizer\.json"):
        egocache.finetune("roberta", "out", settings=finished[1], device="cpu")
    Path("out/tokenizer.json").unlink()
    egocache.finetune("roberta", "out", settings=finished[1], device="cpu")
    egocache.finetune("roberta", "out", settings=finished[1], device="cpu")

    assert len(tuning_groups(egocache.open().catalog)) == 1
    assert sum(sizes) == 2 * 64 + 3 * 8  # two epochs on two groups, and the round that was cut short
    whole, resumed = (load_file(f"{folder}/model.safetensors") for folder in (weights, "out"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    histories = [json.loads(Path(folder, "finetune.json").read_text())["history"] for folder in (weights, "out")]
    assert [r | {"seconds": 0} for r in histories[0]] == [r | {"seconds": 0} for r in histories[1]]


@pytest.mark.parametrize("change", [{"speakers": False}, {"tokens": False}])
def test_without_speakers_or_tokens_nothing_says_who_spoke(finished, weights, change):
    with pytest.raises(InputError, match=f"begun with other {next(iter(change))}"):
        egocache.finetune("roberta", weights, settings=finished[1] | change)
    assert egocache.finetune("roberta", "out", settings=finished[1] | change).tuning_map == pytest.approx(50)


def test_other_folders_are_left_alone(finished, weights):
    with pytest.raises(InputError, match="not a folder that finetune made"):
        egocache.finetune("roberta", finished[1]["model"], settings=finished[1])


def test_small_training_sets_get_more_epochs_unless_a_number_is_given():
    assert [FineTuneSettings().for_size(count).epochs for count in (10, 4000, 8406)] == [8, 2, 1]
    assert FineTuneSettings(preset="paper").for_size(10).epochs == 5
