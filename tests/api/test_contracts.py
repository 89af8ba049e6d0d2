"""What every registered head and stage, and every example, must do. A new one is tested without an edit here."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import fabricated
import pytest
import torch
from support import ROOT

import egocache
from egocache.api.listing import list_plugins
from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.recipe import Tracks
from egocache.heads.batching import batches
from egocache.heads.contract import ContractError, check_head
from egocache.heads.head import HEADS
from egocache.heads.runs.scorer import Scorer
from egocache.heads.training.train import set_up
from egocache.pipeline.extraction.graph import STAGES
from egocache.support.hardware import computing_in
from egocache.support.registry import name_of
from egocache.support.settings import as_text

EXAMPLES = sorted(map(str, (ROOT / "examples").glob("*.py")))
ALL_HEADS = [*HEADS.names(), *filter(HEADS.offers, EXAMPLES)]
ALL_STAGES = [*STAGES.names(), *filter(STAGES.offers, EXAMPLES)]
SMALL = {"width": 16, "audio_width": 16, "face_width": 16, "cross_layers": 2}


def short(reference):
    return Path(reference).name


def small(head):
    return {key: value for key, value in SMALL.items() if key in HEADS.find(head).Settings.model_fields}


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return egocache.open(fabricated.build(tmp_path_factory.mktemp("contracts"), ["train"]))


@pytest.mark.parametrize("head", ALL_HEADS, ids=short)
def test_head(head, features):
    check_head(head, features, small(head))


@pytest.mark.parametrize("head", ["egoadapt", "sicnet", "social", "talknet"])
def test_a_training_step_reads_nothing_back_from_its_device(head, features):
    """The meta device has no values, so it refuses whatever would read one back, and any tensor left on the CPU."""
    setup, device = set_up(head, features, small(head), 0, False), torch.device("meta")
    model = Scorer(head, setup.config.settings, setup.recipes).head.to(device)
    model.loss(next(batches(setup.training, 4, device))).backward()
    assert {parameter.grad.device for parameter in model.parameters()} == {device}


@pytest.mark.parametrize("head", [head for head in ALL_HEADS if head != "random"], ids=short)
def test_a_loss_is_nearly_the_same_in_mixed_precision(head, features):
    setup, device, losses = set_up(head, features, small(head), 0, False), torch.device("cpu"), []
    model, batch = Scorer(head, setup.config.settings, setup.recipes).head, next(batches(setup.training, 4, device))
    for dtype in torch.float32, torch.bfloat16:
        torch.manual_seed(0)
        with computing_in(device, dtype):
            losses.append(model.eval().loss(batch))
    losses[1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.05)


def test_baselines_that_attend_to_30_s_at_a_time(tmp_path):
    turns = [("a", 0, 0.5, 0), ("a", 1, 31.5, 1)]
    cache = egocache.open(fabricated.build(tmp_path, ["train"], turns, ["whisper", "clip", "clip-face", "landmarks"]))
    for head in "talknet", "quavf":
        check_head(head, cache, small(head))


@pytest.mark.parametrize("head", ["bilstm", "quavf"])
@pytest.mark.parametrize("role", ["audio", "face"])
def test_baseline_without_one_input(head, role, features):
    check_head(head, features, small(head) | {role: None})


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (".squeeze(-1)", ".expand(-1, 2)", r"`forward` gives \[6, 2\]"),
        ("masked_mean(self.standardise(stream.values), stream.present)", "stream.values.mean(1)", "its padding"),
        ("self.network(average)", "self.network(average - average.mean(0))", "its batch"),
        ("self.network(average)", "self.network(average / stream.present.any())", "every step is masked"),
        ("self.network(average)", "self.network(average + batch.labels[:, None])", "change with the labels"),
        ("self.standardise =", "self.spare = nn.Linear(1, 1); self.standardise =", "no gradient: spare.weight"),
        ("nn.GELU()", "nn.Threshold(0, nn.Linear(1, 1).bias.item())", "saved and loaded"),
    ],
)
def test_the_head_contract_catches(right, wrong, complaint, features):
    source = Path(EXAMPLES[0]).with_name("average.py").read_text()
    assert source.count(right) == 1
    Path("faulty.py").write_text(source.replace(right, wrong))
    with pytest.raises(ContractError, match=complaint):
        check_head(Path("faulty.py"), features)


@pytest.mark.parametrize(
    ("registry", "name"),
    [(HEADS, h) for h in ALL_HEADS] + [(STAGES, s) for s in ALL_STAGES],
    ids=lambda each: short(getattr(each, "kind", each)),
)
def test_defaults_survive_being_stored_and_typed(registry, name):
    """Runs and recipes store settings as JSON, and suggested commands repeat them as text."""
    kind = registry.find(name).Settings
    defaults = kind.parse({key: "x" for key, field in kind.model_fields.items() if field.is_required()}, name)
    stored = defaults.model_dump(mode="json")
    assert kind.parse(stored, name) == defaults
    assert kind.parse({key: as_text(value) for key, value in stored.items() if value is not None}, name) == defaults


@pytest.mark.parametrize("name", ALL_HEADS, ids=short)
def test_head_names_stages_that_exist_and_presets_that_parse(name):
    kind = HEADS.find(name).Settings
    for role, mark in kind.roles().items():
        assert {kind.model_fields[role].default, *mark.alternatives} <= {None, *STAGES.names(), *map(name_of, EXAMPLES)}
    for preset in kind.presets:
        assert kind.parse({"preset": preset}, name) != kind.parse({}, name)


@pytest.mark.parametrize("name", ALL_STAGES, ids=short)
def test_stage_declares_itself(name):
    kind = STAGES.find(name)
    stage, fields = kind(kind.Settings.model_construct()), kind.Settings.model_fields.keys()
    assert {*stage.upstream, kind.follows} <= {None, *STAGES.names()} - {name}
    assert set(stage.reads) <= set(get_args(Facet))
    assert stage.tracks in get_args(Tracks)
    assert stage.rate_hz is None or stage.rate_hz > 0
    assert kind.batch_sizes.keys() == {"cpu", "cuda"}
    assert fields & {"model", "weights", "file"} <= set(kind.file_settings) <= fields, "paths stay out of keys"
    assert not fields & {"device", "batch_size", "workers"}, "what changes only the speed stays out of keys"
    (listed,) = list_plugins(name).stages
    assert listed.summary


def test_stages_import_no_model_library():
    """`status`, `--dry-run` and a run with nothing to do would all wait for it."""
    script = (
        "import sys; from egocache.pipeline.extraction.graph import STAGES; [*map(STAGES.find, STAGES.names())]; "
        "print(*sys.modules.keys() & {'torch', 'transformers', 'open_clip', 'timm', 'facenet_pytorch'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
