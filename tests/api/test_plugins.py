"""Heads and stages from files and from installed packages, `egocache list`, and the gaze example."""

import socket
import sys
from pathlib import Path

import fabricated
import numpy as np
import pytest
from support import ROOT, SHARED, needs_shared, run_json, write_tables

import egocache
from egocache.api.listing import list_plugins
from egocache.heads.head import HEADS
from egocache.pipeline.extraction.graph import STAGES, resolve
from egocache.support.errors import InputError

EXAMPLES = ROOT / "examples"
GAZE, AVERAGE = str(EXAMPLES / "gaze.py"), str(EXAMPLES / "average.py")

LENGTH = '''"""How long each utterance is."""
import numpy as np
from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import DerivedStage

class Length(DerivedStage):
    tracks, rate_hz = "utterance", None

    def columns(self):
        return {"values": Column.of("float32", feature=1)}

    def compute(self, clip, upstream):
        start, end = np.array([span[1:] for span in clip.spans]).T / 1000
        yield Steps(np.arange(len(start)), start, start >= 0, {"values": (end - start)[:, None]})
'''


@pytest.fixture
def tables(tmp_path):
    return fabricated.build(tmp_path, stages=())


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip does, in a folder on the path. `modules` maps names to source."""
    site = tmp_path / "site"

    def install(package, entry_points, **modules):
        (metadata := site / f"{package}-1.0.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        for name, source in modules.items():
            (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        return site

    yield install
    for path in site.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_installed_plugins_work_by_name_and_a_stage_is_keyed_by_its_code(install, tables):
    site = install(
        "lab",
        "[egocache.stages]\nlength = lab_stage:Longer\n[egocache.heads]\nlab-average = lab_head",
        lab_base=LENGTH,
        lab_stage="from lab_base import Length\nclass Longer(Length): pass\n",
        lab_head=Path(AVERAGE).read_text(),
    )
    assert egocache.extract(needed_by="lab-average", settings={"features": "length"}).computed == 1
    assert egocache.extract(stages=["length"]).computed == 0
    assert egocache.train_head("lab-average", settings={"features": "length", "epochs": 1}).val.map
    assert list_plugins("length").stages[0].provider == "package lab 1.0"
    for module in "lab_stage", "lab_base":
        with (site / f"{module}.py").open("a") as source:
            source.write("# edited\n")
        with pytest.raises(InputError, match="Restart Python"):
            egocache.extract(stages=["length"])
        del sys.modules["lab_stage"], sys.modules["lab_base"]
        assert egocache.extract(stages=["length"]).computed == 1


def test_a_clash_of_names_is_an_error(install):
    install("one", "[egocache.stages]\nwhisper = m:A\n[egocache.heads]\ntwin = m:B")
    install("two", "[egocache.heads]\ntwin = n:B")
    with pytest.raises(InputError, match=r"named 'whisper' \(built in; package one 1.0\)"):
        STAGES.find("whisper")
    with pytest.raises(InputError, match=r"package one 1.0; package two 1.0"):
        HEADS.find("twin")


def test_two_stages_of_one_run_cannot_share_a_name():
    Path("other").mkdir()
    for name in "length.py", "other/length.py", "transcript.py":
        Path(name).write_text(LENGTH)
    for references in ["length.py", "other/length.py"], ["transcript", "transcript.py"]:
        with pytest.raises(InputError, match="are both stage"):
            resolve(references, {})
    assert len({recipe.key for recipe in resolve(["length.py", "./length.py", "length"], {})}) == 1


def test_a_broken_package_fails_only_what_names_it(install):
    install(
        "lab",
        "[egocache.heads]\nbroken = lab_broken:Head\nodd = json:loads\n[egocache.stages]\nquits = lab_quits",
        lab_broken="import json\nimport not_installed\n",
        lab_quits="raise SystemExit(3)",
    )
    with pytest.raises(InputError, match=r"of package lab 1.0 cannot be loaded.*not_installed.*lab_broken.py, line 2"):
        HEADS.find("broken")
    listing = list_plugins(None)
    assert {each.name for each in listing.heads + listing.stages if each.problem} == {"broken", "odd", "quits"}
    assert "Unusable" in listing.describe()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("def columns(self):", "def columns(self)", r"SyntaxError: expected ':' \(.*length.py, line 10\)"),
        ("numpy as np", "nunpy as np", r"No module named 'nunpy' \(.*length.py, line 2\)"),
        ("def compute", "def computed", "class Length must define `compute`"),
        ("(DerivedStage)", "", "one subclass of Stage, and it has: none"),
        ("Column.of", "Column.off", r"cannot be set up. AttributeError.*length.py, line 11"),
        ('Column.of("float32", feature=1)', '"float32"', "must be a Column"),
        ('return {"values"', 'return {"time": Column(), "values"', "'time' is taken"),
        ('"utterance"', '"utterances"', "declares something wrongly.*tracks"),
        ("    def columns", "    class Settings: pass\n    def columns", "must be a subclass of Settings"),
        ("    def columns", '    upstream = ("whisper")\n    def columns', "`upstream` must be a tuple"),
        ('"float32"', '"float33"', "Did you mean 'float32'"),
        ('"utterance", None', '"utterance", 0', "`rate_hz` must be above 0"),
        (
            "    def columns",
            '    file_settings = ("file",)\n    class Settings(DerivedStage.Settings): file: str = "length.py"\n'
            "    def columns",
            r"`files\(\)` does not give length.py",
        ),
    ],
)
def test_a_mistake_in_a_file_is_explained(right, wrong, message):
    assert LENGTH.count(right) == 1
    Path("length.py").write_text(LENGTH.replace(right, wrong))
    with pytest.raises(InputError, match=message):
        resolve(["length.py"], {})


def test_a_failure_while_computing_names_its_line(tables):
    Path("length.py").write_text(LENGTH.replace("/ 1000", "/ thousand"))
    assert egocache.extract(stages=["length.py"]).failures[0]["cause"].endswith("length.py, line 14)")


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ('tracks, rate_hz = "utterance", None', "", "a step is on track 4, and the clip has 4: one for each person"),
        ("), start, start", "), start * 1000, start", "a step at 10 s belongs to the utterance from 0.01"),
        ("), start, start", "), start * 0, start", "a step at 0 s belongs to the utterance from 1.1"),
        ("start >= 0", "True", "'present' has shape []"),
        ('{"values": (', '{"value": (', "'values' is not among those given: value"),
        ("yield", "return", "'Steps' object is not iterable"),
    ],
)
def test_misplaced_or_misshapen_steps_are_not_stored(tables, right, wrong, cause):
    assert LENGTH.count(right) == 1
    Path("length.py").write_text(LENGTH.replace(right, wrong))
    assert cause in egocache.extract(stages=["length.py"]).failures[0]["cause"]


def test_a_mask_of_zeros_and_ones_is_a_mask(tables):
    Path("length.py").write_text(LENGTH.replace("start >= 0", "[0, 1, 1, 1, 1, 1, 1]"))
    egocache.extract(stages=["length.py"])
    cache = egocache.open()
    assert [bool(cache.read("length", name).values.any()) for name in cache.utterances.id[:7]] == [False] + [True] * 6


def test_a_stage_with_one_step_for_each_person_gives_it_to_all_their_utterances(tables):
    body = "n = len(clip.speakers); yield Steps(range(n), [0] * n, [True] * n, {'values': np.c_[:n]})"
    Path("who.py").write_text(LENGTH.replace('"utterance"', '"person"').partition("start, end")[0] + body)
    egocache.extract(stages=["who.py"])
    cache = egocache.open()
    assert [cache.read("who", name).values.item() for name in cache.utterances.id[:7]] == [0, 0, 2, 1, 0, 3, 1]


def test_modules_beside_a_stage_can_be_imported_and_count_in_its_key(tables, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab").mkdir()
    Path("lab/length.py").write_text("from lab_units import MS\n" + LENGTH.replace("1000", "MS"))
    Path("lab/lab_units.py").write_text("from lab_constants import MS")
    Path("lab/lab_constants.py").write_text("MS = 1000")
    first = egocache.extract(stages=["lab/length.py"])
    assert (first.computed, first.failed) == (1, 0)
    Path("lab/lab_constants.py").write_text("MS = 1000.0")
    with pytest.raises(InputError, match=r"lab_constants.py has changed.*Restart Python"):
        egocache.extract(stages=["lab/length.py"])
    del sys.modules["lab_units"], sys.modules["lab_constants"]
    assert resolve(["lab/length.py"], {})[0].name not in first.recipes
    with pytest.raises(InputError, match=r"Did you mean 'lab/length.py'"):
        STAGES.find("lab/length")


@pytest.mark.parametrize("is_late", [False, True])
def test_two_folders_may_each_have_a_module_of_one_name(tables, monkeypatch, is_late):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"lab_scale_{is_late}"
    source = LENGTH.replace("(end - start)", "(0 * end + SCALE)")
    line = f"from {module} import SCALE\n"
    source = source.replace("        start, end", f"        {line}        start, end") if is_late else line + source
    for scale, name in enumerate("ab"):
        Path(name).mkdir()
        Path(name, f"{name}.py").write_text(source + f"# {name}")
        Path(name, f"{module}.py").write_text(f"SCALE = {scale}")
    if is_late:  # the first would get the second's module
        with pytest.raises(InputError, match="Rename"):
            egocache.extract(stages=["a/a.py", "b/b.py"])
    else:
        egocache.extract(stages=["a/a.py", "b/b.py"])
        cache = egocache.open()
        assert [cache.read(name, cache.utterances.id[0]).values.item() for name in "ab"] == [0, 1]


def test_list_shows_everything_without_the_network(monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: attempts.append(address))
    listing = list_plugins(None)
    assert not attempts
    assert [each.name for each in listing.stages + listing.heads if not each.problem] == STAGES.names() + HEADS.names()
    assert "lips=clip" in listing.describe()
    detail = " ".join(list_plugins("egoadapt").describe().split())
    assert "psa_probability=0.5 How often an utterance is heard with noise" in detail
    assert "by frame or utterance. One of: none, fine, coarse" in detail
    with pytest.raises(InputError, match="Did you mean 'talknet'"):
        list_plugins("talkent")


def test_list_describes_a_file_as_json():
    (stage,) = run_json("list", GAZE)["stages"]
    assert (stage["inputs"], stage["settings"][0]["default"]) == (["id", "spans", "wearer"], None)


def test_the_example_head_is_short():
    assert len(Path(AVERAGE).read_text().splitlines()) <= 30


def test_gaze_keeps_the_gaps_of_each_person():
    clips = [{"clip": clip, "wearer": "A"} for clip in ("m1-A", "m10-A")]
    rows = [{"clip": clip["clip"], "speaker": "B", "start": 0, "end": 6} for clip in clips]
    looks = ["m1,B,2,3,table", "m1,B,0,1,A", "m1,B,1,2,C", "m1,A,2,4,B", "m1,A,4,5,table", "m1,C,0,6,A"]
    Path("gaze.csv").write_text("\n".join(["meeting,person,start,end,target", *looks]))
    egocache.extract(write_tables(Path("data"), clips, rows), stages=[GAZE], settings={"gaze.file": "gaze.csv"})
    cache = egocache.open()
    gaze = cache.read("gaze", "m1-A:B:0-6000")
    seconds = ["110000", "101000", "100111", "000011", "000010", "000000"]
    np.testing.assert_array_equal(gaze.values, np.repeat([list(map(int, flags)) for flags in seconds], 30, axis=0))
    assert gaze.present.tolist() == [True] * 150 + [False] * 30
    assert not cache.read("gaze", "m10-A:B:0-6000").present.any()


@needs_shared
def test_the_examples_find_the_addressee_in_ami():
    egocache.extract(SHARED / "ami", stages=[GAZE], settings={"gaze.file": str(SHARED / "ami/gaze.csv")})
    settings = {"features": "gaze", "epochs": 1, "batch_size": 256, "learning_rate": 0.01}
    assert egocache.train_head(AVERAGE, settings=settings).val.map > 54  # chance is about 50
