import os
from pathlib import Path

import pytest
from simulated_gpu import simulated_gpu
from support import ROOT, STAGE_FILES

from egocache.api.checking import doctor


def results(checkup):
    return {check.name: (check.result, check.details) for check in checkup.checks}


def test_stages_and_heads_are_timed_against_float32_and_nothing_is_left(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    source = Path(STAGE_FILES["loudness"]).read_text().replace("import AudioStage", "import AudioStage, Precision")
    settings = "    class Settings(AudioStage.Settings):\n        precision: Precision = 'auto'\n\n    def columns"
    Path("whisper.py").write_text(source.replace("    def columns", settings, 1))
    with simulated_gpu():
        checkup = doctor(only=["whisper.py", str(ROOT / "examples/average.py")])
    found = results(checkup)
    assert checkup.failed == 0
    assert "Simulated GPU" in found["device"][1]
    assert "in float16" in found["stage whisper"][1]
    assert "differ by 0.00%" in found["stage whisper"][1]
    assert "in bfloat16" in found["head average"][1]
    assert not Path("cache").exists()
    assert not Path("state/egocache/precision").exists()  # a verdict must rest on the user's own data


def test_it_says_what_fails_and_what_it_could_not_check_and_downloads_nothing(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *_: pytest.fail("it went online"))
    Path("faulty.py").write_text(Path(STAGE_FILES["loudness"]).read_text().replace("levels =", "levels = 1 / 0;"))
    Path("cache").mkdir()
    Path("cache/thesis.tex").touch()
    checkup = doctor(only=["whisper", "transcript", "faulty.py", "landmark-pose", "egoadapt"], device="cpu")
    found = results(checkup)
    assert [name for name in found if found[name][0] == "failed"] == ["cache", "stage faulty"]
    assert "ZeroDivisionError" in found["stage faulty"][1]
    for name in "stage whisper", "stage transcript", "head egoadapt", "weights of Whisper-small":
        assert found[name][0] == "not checked"
    assert "--download" in checkup.describe()
    assert os.environ["EGOCACHE_DOWNLOADS"] == "hub"


def test_an_unusable_gpu_is_reported_with_the_other_checks():
    with simulated_gpu() as gpu:
        gpu.fault = "CUDA error: no kernel image is available for execution on the device"
        found = results(doctor())
    assert (found["device"][0], found["cache"][0], found["stages and heads"][0]) == ("failed", "ok", "not checked")
