from pathlib import Path

import fabricated
import pytest
from learnable import interrupt_in_round
from support import ROOT

import egocache
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.support.errors import InputError

QUICK = {"epochs": 2, "final_epochs": 1, "members": 1}


@pytest.fixture
def cache(tmp_path):
    return egocache.open(fabricated.build(tmp_path, ["train"] * 5 + ["val"], stages=["whisper"]))


def train(out="run", folds=2, settings=QUICK, **options):
    return egocache.train_head("social", out=out, settings=settings, folds=folds, device="cpu", **options)


def test_every_training_utterance_is_scored_by_a_run_that_never_saw_its_group(cache):
    before = Path("cache/zarr.json").read_bytes()
    trained = train()
    rows = cache.utterances.query("split == 'train' and not by_wearer")
    scores = Run("run").fold_scores
    assert sorted(scores) == sorted(rows.id)
    assert trained.folds.map == mean_average_precision(rows.label.to_numpy(int), [scores[name] for name in rows.id])

    seen = [set(Run(f"run/folds/{number}-of-2").seen.groups) for number in (1, 2)]
    assert (seen[0] | seen[1], seen[0] & seen[1]) == (set(rows.group), set())
    egocache.evaluate("run/folds/1-of-2", split="train", predictions="first.csv")
    first = dict(line.split(",")[::2] for line in Path("first.csv").read_text().splitlines()[1:])
    unseen = rows.id[~rows.group.isin(seen[0])]
    assert [float(first[name]) for name in unseen] == pytest.approx([scores[name] for name in unseen])
    assert trained.val.scores == train("plain", folds=0).val.scores
    assert Path("cache/zarr.json").read_bytes() == before


def test_folds_resume_and_can_be_added_to_a_finished_run(cache, monkeypatch, caplog):
    train(folds=0)
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            train()
    assert "--folds 2" in caplog.text
    train(), train("whole")
    assert Run("run").fold_scores == Run("whole").fold_scores
    with pytest.raises(InputError, match="holds a run with 2 folds"):
        train(folds=3)


@pytest.mark.parametrize("folds", [-1, 1, 6])
def test_an_impossible_number_of_folds_is_refused_before_training(cache, folds):
    with pytest.raises(InputError, match="groups in the train split is 5"):
        train(folds=folds)
    assert not Path("run").exists()


def test_an_input_that_was_fitted_on_a_fold_is_refused(cache):
    stage = (ROOT / "tests/stages/hint.py").read_text()
    Path("hint.py").write_text(stage.replace('.split(",")], [], [], [])', '.split(",")], ["clip3"], [], [])'))
    egocache.extract(stages=["hint.py"], settings={"hint.memorised": "clip3"})
    with pytest.raises(InputError, match="was fitted on group clip3"):
        train(settings=QUICK | {"lips": "hint"})


def test_learning_curves_go_to_tensorboard(cache):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(folds=0, tensorboard=True), train(folds=0, tensorboard=True)
    points = events.EventAccumulator("run/tensorboard").Reload().Scalars("tuning_loss")
    assert [point.step for point in points] == [1, 2]
    assert [point.value for point in points] == pytest.approx([epoch["tuning_loss"] for epoch in Run("run").epochs])
