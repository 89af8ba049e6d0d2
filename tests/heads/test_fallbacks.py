import fabricated
import pytest

import egocache
from egocache.heads.head import HEADS
from egocache.heads.runs.run import Run
from egocache.support.errors import NotExtractedError

CASES = [("egoadapt", "pose", "sixdrepnet", "landmark-pose"), ("sicnet", "face", "magface", "clip-face")]
QUICK = {"epochs": 1, "width": 8}


@pytest.mark.parametrize(("head", "role", "papers", "fallback"), CASES)
def test_only_an_input_that_nobody_named_falls_back(head, role, papers, fallback, tmp_path, caplog):
    fabricated.build(tmp_path, stages=[stage for stage in fabricated.LAYOUTS if stage != papers])
    run = Run(egocache.train_head(head, settings=QUICK).run)
    assert run.recipes[role].stage == fallback
    assert run.config.stand_ins[role] in caplog.text
    assert f"egocache extract --stage {papers}" in run.config.stand_ins[role]
    for named in {role: papers}, {"preset": "paper"}:
        with pytest.raises(NotExtractedError, match=f"lacks: {papers}"):
            egocache.train_head(head, settings=QUICK | named)
    assert Run(egocache.train_head(head, settings=QUICK | {role: fallback}).run).config.stand_ins == {}

    both = fabricated.build(tmp_path / "both")
    run = Run(egocache.train_head(head, settings=QUICK, cache=both).run)
    assert (run.recipes[role].stage, run.config.stand_ins) == (papers, {})


@pytest.mark.parametrize("head", ["egoadapt", "sicnet", "quavf", "bilstm", "talknet"])
def test_the_papers_train_on_unknown_speakers_too(head):
    assert HEADS.find(head).Settings.parse({"preset": "paper"}, head).unknown_speakers
