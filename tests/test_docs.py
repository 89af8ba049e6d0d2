"""The manual's examples. Python blocks are run, and command lines and sweep files are checked against the real ones.

A page's Python blocks run in order and share their variables, beside a small synthetic `egocache-demo`. A block whose
first line is `# name.py` is saved as that file instead. tests/api/test_plugins.py runs the Python files in examples/.
"""

import itertools
import re
import shlex
import shutil
import socket
from pathlib import Path

import fabricated
import numpy as np
import pytest
import typer.main
from markdown_it import MarkdownIt
from support import ROOT

import egocache
from egocache.cli import app
from egocache.demo import HEAD
from egocache.heads.head import HEADS
from egocache.pipeline.extraction.graph import STAGES
from egocache.support.settings import parse_assignments

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
DEMO_STAGES = ["whisper", "clip", "landmarks", "landmark-pose"]

# A Python block that holds one of these is compiled, but not run.
NOT_RUN = {"SLURMCluster": "needs Slurm"}


def blocks(page, language):
    """Each block's code, after as many empty lines as put it on its own line numbers."""
    fences = (token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence")
    return ["\n" * (token.map[0] + 1) + token.content for token in fences if token.info == language]


def command_lines(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            for start in (index + 1 for index, word in enumerate(words) if word.split("/")[-1] == "egocache"):
                if start == 1 or re.fullmatch(r"&&|\||do|\w+=.*", words[start - 2]):
                    yield list(itertools.takewhile(lambda word: word[:1] not in "|&;>", words[start:]))


def check_command(words):
    """Parses it without running it. The names and settings of built-in heads and stages must be real too."""
    name, *arguments = words
    if name in ("--help", "--version"):
        return
    options = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assignments = parse_assignments(options.get("settings") or [])
    head = options["head"] if name == "train-head" else options.get("needed_by")
    if head in HEADS.names() or (name == "train-head" and not head.endswith(".py") and not head.isupper()):
        HEADS.find(head).Settings.parse({key: text for key, text in assignments.items() if "." not in key}, head)
    if name == "extract":
        for stage in options["stages"] or ():
            assert stage in STAGES.names() or re.search(r"@|\.py$|^[A-Z]+$", stage), stage
        for stage, _, key in (dotted.partition(".") for dotted in assignments):
            assert not key or stage not in STAGES.names() or key in STAGES.find(stage).Settings.model_fields, key


@pytest.fixture(scope="module")
def _demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "egocache-demo"
    cache = fabricated.build(folder, stages=DEMO_STAGES, with_sound=True)
    tiny = {"epochs": 1, "width": 8, "cross_layers": 1}
    egocache.train_head("egoadapt", out=folder / "run", settings=HEAD | tiny, cache=cache)
    return folder


def run_page(page):
    variables = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        code = compile(block, page, "exec")
        if file := re.match(r"\s*# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        elif not any(mark in block for mark in NOT_RUN):
            exec(code, variables)
    return variables


@pytest.fixture
def demo(_demo, monkeypatch):
    def refuse(host, *_, **__):
        pytest.fail(f"An example would download from {host}. Use the demo's stages, or list it in NOT_RUN.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    shutil.copytree(ROOT / "examples", "examples")
    return shutil.copytree(_demo, Path("egocache-demo"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, demo):
    run_page(page)


def test_xarray_alone_finds_what_egocache_reads(demo):
    steps, cache = run_page(ROOT / "docs/exchange.md")["steps"], egocache.open(demo / "cache")
    np.testing.assert_array_equal(steps["values"], cache.read("whisper", cache.utterances.id[0]).values)


@pytest.mark.parametrize(
    "words", [pytest.param(w, id=f"{page.name} {' '.join(w)}") for page in PAGES for w in command_lines(page)]
)
def test_commands_parse(words):
    check_command(words)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("extract --stages whisper", "No such option"),
        ("extract --stage wisper", "wisper"),
        ("extract --stage clip --set clip.marginn=1", "marginn"),
        ("train-head egoadapt --set widht=8", "Did you mean 'width'"),
        ("evaluate", "Missing"),
    ],
)
def test_a_wrong_command_is_noticed(line, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```sh\ncd data && egocache \\\n  {line}  # a remark\n```\n")
    (words,) = command_lines(page)
    with pytest.raises(Exception, match=complaint):
        check_command(words)
