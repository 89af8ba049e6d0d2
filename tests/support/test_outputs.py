"""The rule that decides whether a command may replace a file."""

import subprocess
import sys
from pathlib import Path

import pytest

from egocache.support.errors import InputError
from egocache.support.outputs import Output


def test_an_unedited_output_is_replaced_again_and_again():
    for content in b"first", b"second", b"second", b"first":
        Output("new/scores.csv", "scores").write(content)
        assert Path("new/scores.csv").read_bytes() == content
    assert [path.name for path in Path("new").iterdir()] == ["scores.csv"]


def test_foreign_and_edited_files_and_other_outputs_are_refused():
    Path("labels.csv").write_bytes(b"mine")
    Output("edited.csv", "scores").write(b"ours")
    Path("edited.csv").write_bytes(b"Ours")
    Output("other.csv", "predictions for walk.mp4").write(b"ours")
    for name in "labels.csv", "edited.csv", "other.csv":
        with pytest.raises(InputError, match=f"{name} exists"):
            Output(name, "scores")


def test_an_edit_during_the_work_is_kept():
    Output("scores.csv", "scores").write(b"ours")
    output = Output("scores.csv", "scores")
    Path("scores.csv").write_bytes(b"edited")
    with pytest.raises(InputError):
        output.write(b"new")
    assert Path("scores.csv").read_bytes() == b"edited"


@pytest.mark.parametrize("path", [".", "file/scores.csv", Path("s3://bucket/scores.csv")])
def test_a_destination_that_cannot_be_a_file_is_refused_at_once(path):
    Path("file").touch()
    with pytest.raises(InputError, match="--predictions"):
        Output(path, "scores", "--predictions")


def test_what_a_killed_writer_left_goes_with_the_next_output_and_a_live_writers_stays():
    killed = (
        "import os; from egocache.support.outputs import Output\n"
        "with Output('a.h5', 'features').writing() as partial: partial.touch(); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", killed], check=False)
    (abandoned,) = Path().glob(".*.partial")
    with Output("b.h5", "features").writing() as live:
        live.write_bytes(b"b")
        Output("c.h5", "features").write(b"c")
    assert not abandoned.exists()
    assert Path("b.h5").read_bytes() == b"b"
