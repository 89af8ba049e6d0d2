from pathlib import Path
from statistics import fmean, stdev

import pandas as pd
import pytest
from support import CHEAP_INPUTS, ROOT, run_cli

import egocache
from egocache.heads.head import HEADS
from egocache.heads.training import train as training
from egocache.heads.training.sweep import SweepFile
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
    settings = [
        HEADS.find(row.head or plan.head).Settings.parse(plan.settings | row.settings, row.name) for row in plan.rows
    ]
    assert len(set(settings)) == len(plan.rows) >= 3
