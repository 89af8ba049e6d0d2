"""Ordinary mistakes in a user's head or stage, and stages that build on another kind."""

from pathlib import Path

import fabricated
import numpy as np
import pytest
from support import STAGE_FILES, flat, still_boxes, write_tables, write_video
from test_plugins import AVERAGE, LENGTH

import egocache
from egocache.support.errors import InputError

ECHO = """
from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage.face import ParticipantStage

class Echo(ParticipantStage):
    upstream = ("colour",)

    def columns(self):
        return {"values": Column.of("float16", feature=3)}

    def encode(self, faces, upstream):
        return {"values": upstream["colour"].columns["values"], "present": upstream["colour"].present}
"""


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return fabricated.build(tmp_path_factory.mktemp("own"), ["train", "val"], stages=["whisper"], with_sound=True)


def train(cache, right, wrong):
    source = Path(AVERAGE).read_text()
    assert source.count(right) == 1
    Path("mine.py").write_text(source.replace(right, wrong))
    return egocache.train_head(Path("mine.py"), settings={"epochs": 1}, cache=cache)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('batch["features"]', 'batch["audio"]', r"no stream 'audio'.*mine.py, line"),
        ('widths["features"], settings', "5, settings", r"cannot be multiplied.*mine.py, line"),
        ("Annotated[str, Input()]", "str", r"from its inputs \(none\).*mine.py, line"),
        ("self.network(average)", "self.network(stream.values)", r"`forward` gives \(\d+, \d+\)"),
        ("return self.network", "self.network", "`forward` gives None"),
        (".squeeze(-1)", ".squeeze(-1) + batch.labels", "Only `loss` may read the labels"),
    ],
)
def test_a_mistake_in_a_head_is_explained(features, right, wrong, message):
    with pytest.raises(InputError, match=message):
        train(features, right, wrong)


def test_a_head_may_tie_weights(features):
    assert train(features, "self.network = nn", "self.network = self.twin = nn").val.map


def test_a_stage_that_fails_to_load_names_its_line(tmp_path):
    fabricated.build(tmp_path, ["train"], stages=())
    Path("length.py").write_text(LENGTH + "\n    def load(self, runtime):\n        import not_installed\n")
    with pytest.raises(InputError, match=r"cannot be loaded.*not_installed.*length.py, line"):
        egocache.extract(stages=[Path("length.py")])


def test_training_refuses_the_features_of_an_edited_stage(tmp_path):
    fabricated.build(tmp_path, ["train"], stages=())
    Path("length.py").write_text(LENGTH)
    (recipe,) = egocache.extract(stages=["length.py"]).recipes
    Path("length.py").write_text(LENGTH.replace("end - start", "start"))
    for name in "length", "length.py":
        with pytest.raises(InputError, match="as it is now"):
            egocache.train_head(AVERAGE, settings={"features": name})
    assert egocache.train_head(AVERAGE, settings={"features": recipe, "epochs": 1}).run


@pytest.mark.parametrize("in_one_pass", [True, False])
def test_a_participant_stage_gets_its_own_persons_upstream_rows(tmp_path, in_one_pass):
    """The listener sorts first, so the two stages number the speaker differently."""
    write_video(tmp_path / "v.mkv", [(0, flat(200)), (1, flat(200))])
    boxes = still_boxes("c", 0, 1, person="listener") + still_boxes("c", 0, 1, person="speaker")
    utterance = {"clip": "c", "speaker": "speaker", "start": 0, "end": 1}
    egocache.ingest(write_tables(tmp_path / "data", [{"clip": "c", "media": tmp_path / "v.mkv"}], [utterance], boxes))
    Path("echo.py").write_text(ECHO)
    if not in_one_pass:
        egocache.extract(stages=[STAGE_FILES["colour"]])
    egocache.extract(stages=[STAGE_FILES["colour"], "echo.py"])
    everyone = egocache.open().read("echo", "c:speaker:0-1000", egocache.View(people="all", pool="mean"))
    assert everyone.people == ("speaker",)
    np.testing.assert_allclose(everyone.values, 200, atol=3)
