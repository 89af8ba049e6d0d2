"""A run folder is enough: it finds its data, keeps its code, and loses nothing."""

import json
import shutil
from pathlib import Path

import fabricated
import pytest
from learnable import interrupt_in_round
from support import ROOT

import egocache
from egocache.heads.builtin.social import Social
from egocache.heads.runs.run import Run
from egocache.support.errors import InputError

QUICK = {"epochs": 2, "final_epochs": 0, "members": 1}
FLIPPED = [(*turn[:3], turn[3] if turn[3] == "" else 1 - turn[3]) for turn in fabricated.TURNS]


def build(folder, **options):
    return fabricated.build(Path(folder).absolute(), stages=["whisper"], **options)


def train(cache, out="run", head="social"):
    return egocache.train_head(head, out=out, settings=QUICK if head == "social" else {"epochs": 1}, cache=cache)


def edit_config(run, edit):
    config = json.loads(Path(run, "config.json").read_text())
    edit(config)
    Path(run, "config.json").write_text(json.dumps(config))


def test_a_run_is_scored_on_its_own_data_unless_other_data_is_named(monkeypatch):
    mine, other = build("mine"), build(".", turns=FLIPPED)
    trained = train(mine)
    assert egocache.evaluate("run") == trained.val
    assert egocache.evaluate("run", cache="cache").cache == str(other)
    monkeypatch.setenv("EGOCACHE_CACHE", "cache")
    with pytest.raises(InputError, match="holds other data"):
        egocache.evaluate("run")
    monkeypatch.delenv("EGOCACHE_CACHE")

    mine.rename("moved")
    with pytest.raises(InputError, match="neither there nor in cache"):
        egocache.evaluate("run")
    shutil.rmtree("cache")
    Path("moved").rename("cache")
    assert egocache.evaluate("run").scores == trained.val.scores


def test_an_older_run_without_media_is_not_matched_to_other_labels_by_its_clips_names():
    mine, _ = build("mine"), build(".", turns=FLIPPED)
    trained = train(mine)
    edit_config("run", lambda config: config.pop("cache_from_run"))
    seen = json.loads(Path("run/seen.json").read_text())
    Path("run/seen.json").write_text(json.dumps({key: seen[key] for key in ("clips", "groups", "media", "box_only")}))
    mine.rename("moved")
    with pytest.raises(InputError, match="neither there nor in cache"):
        egocache.evaluate("run")
    shutil.rmtree("cache")
    Path("moved").rename("cache")
    assert egocache.evaluate("run").scores == trained.val.scores


def test_a_moved_cache_is_told_from_one_without_the_media_and_serves_a_folds_run(learnable):
    settings = QUICK | {"lips": "colour"}
    trained = egocache.train_head("social", out="run", settings=settings, folds=2)
    Path("project").mkdir()
    Path("cache").rename("project/cache"), Path("run").rename("project/run")
    assert egocache.evaluate("project/run").scores == trained.val.scores
    assert egocache.evaluate("project/run/folds/1-of-2").cache == str(Path("project/cache").resolve())
    Path("project/cache").rename("elsewhere")
    build(".")
    with pytest.raises(InputError, match="neither there nor in cache"):
        egocache.evaluate("project/run")


def test_a_copied_project_uses_its_own_copy_of_the_cache():
    train(build("first"), out="first/run")
    shutil.copytree("first", "second")
    assert egocache.evaluate("second/run").cache == str(Path("second/cache").resolve())


def test_other_data_in_the_place_of_a_runs_cache_is_refused():
    train(build("."))
    shutil.rmtree("cache"), shutil.rmtree("data")
    build(".", turns=fabricated.TURNS[1:])
    with pytest.raises(InputError, match="with --cache"):
        egocache.evaluate("run")


def test_runs_from_different_data_are_not_reported_together_unasked():
    train(build("a"), out="first"), train(build("b", turns=FLIPPED), out="second")
    with pytest.raises(InputError, match="second was trained from"):
        egocache.report("first", "second")


def test_a_run_of_another_version_of_its_head_is_refused(monkeypatch):
    cache = build(".")
    train(cache)
    monkeypatch.setattr(Social, "version", 2)
    with pytest.raises(InputError, match="version 1 of its head, and this egocache has version 2"):
        egocache.evaluate("run")
    with pytest.raises(InputError, match="holds a run with other version"):
        train(cache)


def test_resuming_keeps_edits_and_does_not_mind_newer_settings(monkeypatch):
    cache = build(".")
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            egocache.train_head("social", out="run", settings=QUICK | {"words": False}, cache=cache)
    edit_config(
        "run",
        lambda config: (config.update(note="mine"), config["given"].pop("words"), config["settings"].pop("words")),
    )
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n')
    before = {name: Path("run", name).read_text() for name in ("config.json", "metrics.jsonl")}
    train(cache)
    assert Path("run/config.json").read_text() == before["config.json"]
    assert Path("run/metrics.jsonl").read_text().startswith(before["metrics.jsonl"])
    assert [epoch.get("epoch") for epoch in Run("run").epochs] == [1, None, 2]


@pytest.mark.parametrize("out", ["s3://bucket/run", Path("s3://b/run"), "data", "data/clips.csv", "data/clips.csv/run"])
def test_a_bad_destination_is_refused(out):
    with pytest.raises(InputError, match="--out"):
        train(build("."), out=out)


@pytest.fixture
def own_head(tmp_path, request):
    """A head in `lab`, with a module beside it. Importing it leaves the file `ran`."""
    module = f"helper_{abs(hash(request.node.name))}"
    Path("lab").mkdir()
    Path(f"lab/{module}.py").write_text(f"import pathlib\nMARK = pathlib.Path({str(tmp_path / 'ran')!r})\n")
    Path("lab/mine.py").write_text(
        (ROOT / "examples/average.py").read_text() + f"import {module}\n{module}.MARK.touch()\n"
    )
    return "lab/mine.py"


def test_a_run_keeps_its_heads_code_and_asks_before_it_runs_anothers(own_head, monkeypatch, tmp_path):
    trained = train(build("."), head=own_head)
    Path(own_head).write_text("raise SystemExit('edited since')")
    assert egocache.evaluate("run").scores == trained.val.scores
    shutil.rmtree("lab"), Path("run").rename("moved"), Path("ran").unlink()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a colleague"))
    with pytest.raises(InputError, match=r"moved/code/head/mine\.py.*--trust-code"):
        egocache.evaluate("moved")
    assert not Path("ran").exists()
    assert egocache.evaluate("moved", trust_code=True).scores == trained.val.scores


def test_an_added_or_edited_file_is_not_trusted(own_head):
    train(build("."), head=own_head)
    Path("run/code/head/torch.py").write_text("print('anything')")
    with pytest.raises(InputError, match="--trust-code"):
        egocache.evaluate("run")
    Path("run/code/head/torch.py").unlink()
    with Path("run/code/head/mine.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(InputError, match=r"mine\.py has changed since"):
        egocache.evaluate("run", trust_code=True)


def test_a_run_without_kept_code_uses_its_users_file_or_one_that_is_put_inside_it(own_head, monkeypatch, tmp_path):
    trained = train(build("."), head=own_head)
    shutil.rmtree("run/code")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "no records"))
    assert egocache.evaluate("run").scores == trained.val.scores

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "none again"))
    original = Run("run").config.head
    edit_config("run", lambda config: config.update(head=own_head))  # as if `lab` had come in the same archive
    with pytest.raises(InputError, match="code that you have not run"):
        egocache.evaluate("run")
    edit_config("run", lambda config: config.update(head=original))
    Path("lab").rename("elsewhere")
    with pytest.raises(InputError, match=r"Copy that file.*into run/code/head"):
        egocache.evaluate("run")
    Path("elsewhere").rename("run/anywhere")
    assert egocache.evaluate("run", trust_code=True).scores == trained.val.scores


def test_a_run_keeps_its_stages_code(dataset, monkeypatch, tmp_path):
    Path("lab").mkdir()
    stage = shutil.copy(ROOT / "tests/stages/loudness.py", "lab")
    egocache.extract(dataset.folder, stages=[stage])
    egocache.train_head("social", out="run", settings=QUICK | {"audio": "loudness"})
    before = egocache.evaluate("run", split="train")
    shutil.rmtree("lab"), shutil.rmtree("cache")
    assert egocache.extract(dataset.folder, needed_by="run").failed == 0

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a colleague"))
    assert egocache.evaluate("run", split="train").scores == before.scores  # reading features runs no stage
    with pytest.raises(InputError, match=r"loudness\.py.*--trust-code"):
        egocache.extract(dataset.folder, needed_by="run", cache="theirs")
    assert egocache.extract(dataset.folder, needed_by="run", cache="theirs", trust_code=True).computed == 3
