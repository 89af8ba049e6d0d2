from pathlib import Path
from statistics import fmean, stdev

import pandas as pd
import pytest
from support import CHEAP_INPUTS, ROOT, run_cli

import egocache
from egocache.heads.head import HEADS
from egocache.heads.training import train as training
from egocache.heads.training.sweep import SweepFile, expand
from egocache.support.errors import InputError
from egocache.support.settings import as_options, read_settings

SMALL = {**CHEAP_INPUTS, "width": 8, "cross_layers": 1, "epochs": 1}
SWEEP = """
seeds: [0, 1]
rows:
  - {name: "=both | all", published: {map: 84.83}}
  - {name: sound, settings: {visual: false}}
grid: {learning_rate: [0.01]}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "grid.yaml").write_text(SWEEP)
    return tmp_path / "grid.yaml"


def test_a_sweep_tabulates_its_runs_and_resumes(learnable, file, monkeypatch):
    result = egocache.sweep(file, settings=SMALL, out="out")
    maps = [egocache.evaluate(run).map for run in result.rows[0].runs]
    table = pd.read_csv("out/grid.csv")
    assert table.name.tolist() == ["'=both | all learning_rate=0.01", "sound learning_rate=0.01"]
    assert table.loc[0, ["map", "map_sd", "published_map"]].tolist() == pytest.approx([fmean(maps), stdev(maps), 84.83])
    assert rf"| =both \| all learning\_rate=0.01 | 2 | {fmean(maps):.1f} ± " in Path("out/grid.md").read_text()

    Path(result.rows[1].runs[0], "model.safetensors").unlink()
    fitted, fit = [], training.fit
    monkeypatch.setattr(training, "fit", lambda *arguments: fitted.append(arguments) or fit(*arguments))
    assert egocache.sweep(file, settings=SMALL, out="out") == result
    assert len(fitted) == 1

    monkeypatch.setattr(training, "fit", lambda *_: 1 / 0)
    failed = egocache.sweep(file, settings=SMALL | {"width": 16}, out="out")
    assert set(failed.failures.values()) == {"ZeroDivisionError: division by zero"}
    assert pd.read_csv("out/grid.csv").equals(table)


def test_a_sweep_on_workers_gives_the_same_table(learnable, file):
    here = egocache.sweep(file, settings=SMALL, out="here")
    result = run_cli("sweep", file, "--workers", 2, "--out", "there", *as_options(SMALL))
    assert "sound learning_rate=0.01" in result.stdout, result.stderr
    assert pd.read_csv("there/grid.csv")["map"].tolist() == pytest.approx([row.map for row in here.rows], abs=1)


def test_a_failed_run_does_not_stop_the_others(learnable, file):
    file.write_text("seeds: [0]\ngrid: {learning_rate: [1.0e+30, 0.01]}")
    result = egocache.sweep(file, settings=SMALL)
    assert [row.seeds for row in result.rows] == [0, 1]
    assert "learning_rate" in result.failures[result.rows[0].runs[0]]


def test_a_mistake_in_any_row_is_found_before_training(learnable, file):
    file.write_text(SWEEP.replace("visual", "visul"))
    with pytest.raises(InputError, match=r"row 'sound.*Did you mean 'visual'"):
        egocache.sweep(file, settings=SMALL)
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.name)
def test_the_shipped_tables_have_distinct_valid_rows(path):
    plan = SweepFile.parse(read_settings(path), path.name)
    settings = [HEADS.find(row.head).Settings.parse(row.settings, row.name) for row in expand(plan, path, {})]
    assert len(set(settings)) == len(plan.rows) >= 3


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*table*.yaml")), ids=lambda p: p.name)
def test_the_papers_tables_keep_unknown_speakers_and_name_the_inputs_that_have_stand_ins(path):
    plan = SweepFile.parse(read_settings(path), path.name)
    assert (plan.unit, plan.unknown_speakers) == ("utterance" if "sicnet" in path.name else "frame", True)
    for row in expand(plan, path, {}):
        assert row.head == "random" or HEADS.find(row.head).Settings.parse(row.settings, row.name).unknown_speakers
    for row in expand(plan, path, {"preset": "default"}):
        inputs = HEADS.find(row.head).Settings.parse(row.settings, row.name).inputs()
        assert all(role in row.settings for role, stage in inputs.items() if stage in ("sixdrepnet", "magface"))


def test_a_sweep_scores_by_its_unit_and_rule_and_says_so(learnable, file):
    file.write_text("seeds: [0]\nunit: frame\nunknown_speakers: true\nrows: [{head: random}, {head: egoadapt}]")
    result = egocache.sweep(file, settings=SMALL)  # each head takes those of the shared settings that it has
    scores = egocache.evaluate(result.rows[1].runs[0]).scores
    (wanted,) = (score for score in scores if (score.unit, score.unknown_speakers) == ("frame", True))
    assert (result.rows[1].map, result.shared_rows) == (wanted.map, wanted.rows)
    assert result.rows[1].gain == pytest.approx(wanted.map - result.rows[0].map)
    assert "loudness@" in result.describe()
    for text in result.describe(), *(Path(f"runs/sweeps/grid.{suffix}").read_text() for suffix in ("md", "tex")):
        assert "per frame, with unknown speakers" in text
    with pytest.raises(InputError, match="Did you mean 'width'"):
        egocache.sweep(file, settings=SMALL | {"widht": 8})


def test_a_sweep_with_folds_gives_what_compare_gives(learnable, file):
    file.write_text("seeds: [0, 1]\nfolds: 2\nrows: [{head: random}, {head: egoadapt}]")
    result = egocache.sweep(file, settings=SMALL)
    compared = egocache.compare(*(run for row in result.rows for run in row.runs))
    assert (result.split, result.groups, result.rows[1].seeds) == (compared.split, 7, 2)
    assert result.rows[1].interval is not None
    assert [(row.map, row.gain, row.interval) for row in result.rows] == [
        (row.map, row.gain, row.interval) for row in compared.rows
    ]


@pytest.mark.parametrize("suffix", ["csv", "md", "tex"])
def test_a_users_table_is_not_replaced_and_nothing_is_trained(learnable, file, suffix):
    Path(f"grid.{suffix}").write_text("mine")
    with pytest.raises(InputError, match=f"grid.{suffix} exists"):
        egocache.sweep(file, settings=SMALL, out=".")
    assert Path(f"grid.{suffix}").read_text() == "mine"
    assert not list(Path().glob("egoadapt-*"))
