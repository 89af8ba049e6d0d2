import inspect
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st
from support import CHEAP_INPUTS, run_cli, run_json, stage_options

import egocache
from egocache.cli import app
from egocache.heads.runs.run import Run
from egocache.support.settings import as_options, parse_assignments

COMMANDS = typer.main.get_command(app).commands


def test_help_imports_nothing_heavy():
    code = "import sys, egocache.cli; print(*sys.modules)"
    assert not {"numpy", "torch", "pydantic"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
    assert "train-head" in run_cli("--help").stdout


def test_version_is_the_installed_packages():
    assert run_cli("--version").stdout == f"egocache {version('egocache')}\n"


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"demo", "list"}))
def test_every_option_is_a_parameter_of_its_api_function(name):
    function = egocache.import_features if name == "import" else getattr(egocache, name.replace("-", "_"))
    options = {option.name for option in COMMANDS[name].params} - {"as_json", "config", "dry_run", "submission"}
    assert options == inspect.signature(function).parameters.keys()


def test_the_cache_can_come_from_the_environment(dataset, tmp_path):
    assert run_json("ingest", dataset.folder, env=os.environ | {"EGOCACHE_CACHE": "elsewhere"})["clips"] == 3
    assert run_json("status", "--cache", tmp_path / "elsewhere")["labelled"] == {"train": 6}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status"], "There is no cache"),
        (["ingest", "nowhere"], "does not exist"),
        (["ingest", "."], "neither an Ego4D download"),
        (["extract", "--set", "margin"], "KEY=VALUE"),
    ],
)
def test_bad_input_exits_with_2_and_a_plain_message(words, message):
    result = run_cli(*words)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_commands_report_in_words(dataset):
    for words, text in (
        (["ingest", dataset.folder], "3 clips and 9 utterances (labelled: 6 train)"),
        (["extract", *stage_options(), "--dry-run"], "Would compute 9 entries"),
        (["extract", *stage_options()], "Computed 9, reused 0, failed 0"),
        (["status"], "3/3"),
        (["gc"], "Would remove 0 items"),
    ):
        assert text in run_cli(*words).stdout


def test_set_overrides_the_config_file(learnable, tmp_path):
    (tmp_path / "small.yaml").write_text("epochs: 9\nlearning_rate: 1e-3\ncross_layers: 1\n")
    result = run_cli("train-head", "egoadapt", "--config", "small.yaml", *as_options({**CHEAP_INPUTS, "epochs": 1}))
    assert "val: mAP" in result.stdout
    settings = Run("runs/egoadapt-001").config.settings
    assert (settings["epochs"], settings["learning_rate"]) == (1, 0.001)


@given(st.dictionaries(st.from_regex(r"[a-z.]+", fullmatch=True), st.text("ab=/ '", min_size=1).map(str.strip)))
def test_options_parse_back(values):
    assert parse_assignments(as_options(values)[1::2]) == values
