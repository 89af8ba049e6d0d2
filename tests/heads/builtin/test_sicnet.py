from pathlib import Path

import fabricated
import numpy as np
import pytest
import torch
import transformers
import yaml
from ego4d_files import write_segment
from image_models import save_timm
from support import ROOT, write_tables

import egocache
from egocache.cache_schema.annotations import Span
from egocache.cache_schema.dataset import Example, Item, collate
from egocache.cache_schema.views import Features
from egocache.demo import SAMPLE
from egocache.heads.builtin.sicnet import SICNet
from egocache.heads.contract import check_head
from egocache.support.errors import InputError
from egocache.support.settings import parse_assignments

EXAMPLES = ROOT / "examples"
SWITCHES = [{"visual": False}, {"text": None}, *({"text": None, role: None} for role in ("face", "location", "body"))]


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return fabricated.build(tmp_path_factory.mktemp("sicnet"), stages=["roberta", "magface", "body"])


@pytest.mark.parametrize(
    "settings", [*SWITCHES, {"face": None, "body": None}, {"visual_context_s": 2.2, "visual_rate_hz": 3}], ids=str
)
def test_each_ablation_keeps_the_contract(features, settings):
    """Scores are finite with nobody in view and independent of their batch, and every parameter has a gradient."""
    check_head("sicnet", egocache.open(features), {"width": 16, **settings})


def test_the_visual_context_is_section_2_2():
    """Written out as in the paper: each person's joint embedding first, and then their mean."""
    rng = np.random.default_rng(0)
    present = np.array([[0, 0, 0, 0], [1, 0, 1, 1], [0, 1, 1, 0]], dtype=bool)  # the speaker is out of view
    faces, bodies, boxes = (rng.normal(size=(3, 4, width)).astype("f4") * present[..., None] for width in (512, 6, 4))
    times, extras = np.zeros((3, 4)), {"quality": np.linalg.norm(faces, axis=-1), "box": boxes}
    read = {"face": faces, "location": bodies, "body": bodies}
    item = Item(Example("c", Span("a", 0, 2000), 1), {r: Features(v, times, present, extras) for r, v in read.items()})
    settings = SICNet.Settings.parse({"text": None, "visual_context_s": 2}, "sicnet")
    visual = SICNet(settings, {role: values.shape[-1] for role, values in read.items()}).visual

    def joint(person):
        face = max(torch.from_numpy(faces[person]), key=torch.linalg.norm)
        location = visual.project["location"](torch.from_numpy(boxes[person]).flatten())
        return torch.cat([face, location, visual.project["body"](torch.from_numpy(bodies[person]).flatten())])

    (found,) = visual(collate([item], {role: settings.view(role) for role in read}))
    assert found.shape == (768,)
    torch.testing.assert_close(found, (joint(1) + joint(2)) / 2)


def test_each_branch_alone_learns_a_signal_that_only_it_is_given(tmp_path):
    turns = [("a", 2 * index, 2 * index + 1.9, index % 2) for index in range(16)]
    cache = fabricated.build(tmp_path, turns=turns, stages=["roberta", "magface", "body"])
    quick = {"epochs": 8, "learning_rate": 0.01, "width": 16, "visual_context_s": 1}
    for off in ("face", "location", "body"), ("text", "location", "body"), ("text", "face", "location"):
        assert egocache.train_head("sicnet", settings=quick | dict.fromkeys(off), cache=cache).val.map > 90


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Settings that give every stage a tiny seeded backbone."""
    folder = tmp_path_factory.mktemp("tiny")
    save_timm(folder / "image")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.RobertaForMaskedLM(
        transformers.RobertaConfig.from_pretrained("FacebookAI/roberta-base", **sizes)
    ).save_pretrained(folder / "text")
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder / "text")
    image = str(folder / "image")
    visual = {"clip-face.model": image, "clip-face.library": "timm", "body.model": image}
    return {"roberta.model": str(folder / "text")}, visual


def test_both_branches_train_and_score_on_the_demo_sample(tiny):
    head = {"face": "clip-face", "visual_rate_hz": 0.5}
    stages = {**tiny[0], **tiny[1], "transcript.source": "dataset", "clip-face.rate_hz": 0.5, "body.rate_hz": 0.5}
    report = egocache.extract(SAMPLE, needed_by="sicnet", settings=head | stages)
    assert (report.computed, report.failed) == (4 * 14, 0)
    trained = egocache.train_head("sicnet", settings=head | {"epochs": 2})
    evaluation = egocache.evaluate(trained.run, robustness=True)
    by_share_removed = [point.map for point in evaluation.robustness.faces_removed]
    assert evaluation.map == trained.val.map == by_share_removed[0] != by_share_removed[-1]
    with pytest.raises(InputError, match=r"covers 10 s of context.*clip-face\.context_s=15"):
        egocache.train_head("sicnet", settings=head | {"visual_context_s": 15})
    egocache.ingest(write_segment(Path("ego4d"), "a" * 32, np.zeros(16000), {}).parent)
    with pytest.raises(InputError, match=r"needs the conversation.*test set has only isolated segments"):
        egocache.submit(trained.run, "submission.json")


@pytest.mark.parametrize("table", [4, 5])
def test_text_sweeps_run_without_video_and_give_each_row_its_own_recipe(tmp_path, tiny, table):
    clips = [{"clip": f"clip{index}", "split": split} for index, split in enumerate(["train", "train", "val"])]
    turns = [{"speaker": "a", "start": 4 * i, "end": 4 * i + 3, "text": f"Turn {i}.", "label": i % 2} for i in range(6)]
    egocache.ingest(write_tables(tmp_path / "data", clips, [{"clip": c["clip"], **t} for c in clips for t in turns]))
    file = EXAMPLES / f"sicnet_table{table}.yaml"
    plan, keys = yaml.safe_load(file.read_text()), []
    for row in plan["rows"]:
        wanted = parse_assignments(row["settings"]["text"].partition("@")[2].split(","))
        settings = {key if "." in key else f"roberta.{key}": value for key, value in wanted.items()}
        egocache.extract(needed_by="sicnet", settings={"visual": False, **tiny[0], **settings})
        keys.append(egocache.open().recipe("roberta").key)
    assert [egocache.open().recipe(row["settings"]["text"]).key for row in plan["rows"]] == keys
    assert len(set(keys)) == len(keys)
    Path("one_seed.yaml").write_text(yaml.safe_dump(plan | {"seeds": [0]}))
    sweep = egocache.sweep("one_seed.yaml", settings={"epochs": 1, "width": 8})
    assert [row.seeds for row in sweep.rows] == [1] * len(keys)


@pytest.mark.parametrize("table", [2, 3])
def test_visual_sweeps_have_distinct_rows_that_parse(table):
    plan = yaml.safe_load((EXAMPLES / f"sicnet_table{table}.yaml").read_text())
    rows = [SICNet.Settings.parse(plan["settings"] | row.get("settings", {}), row["name"]) for row in plan["rows"]]
    assert len({tuple(row.inputs()) for row in rows}) == len(rows)
