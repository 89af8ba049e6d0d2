"""Files of scores, ensembles, comparisons and their tables."""

import json
import shutil
import subprocess
from pathlib import Path

import fabricated
import numpy as np
import pandas as pd
import pytest
from ego4d_files import write_segment
from PIL import Image
from support import write_tables

import egocache
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.support.errors import InputError

AWKWARD_NAME = r"[a]_b & 50% #1 $x^2$ {c} \input{d} ~<|>-- *"


@pytest.fixture
def rows():
    """The val utterances of known speakers in ./cache: five meetings, each seen by two wearers."""
    rng = np.random.default_rng(0)
    clips = [{"clip": f"m{m}-{w}", "split": "val", "group": f"m{m}", "wearer": "me"} for m in range(5) for w in "ab"]
    clips.append({"clip": "other", "split": "train", "group": "other", "wearer": "me"})
    spoken = [
        {"clip": c["clip"], "speaker": "x" if t else "-1", "start": t, "end": t + rng.random(), "label": t % 2}
        for c in clips
        for t in range(21)
    ]
    egocache.ingest(write_tables(Path("data"), clips, spoken))
    utterances = egocache.open().utterances
    known = utterances[(utterances.split == "val") & (utterances.speaker != "-1")]
    return known[["id", "clip"]].assign(label=known.label.astype(int))


def write_scores(name, rows, skill, seed=0):
    logits = skill * (rows.label - 0.5) + np.random.default_rng(seed).normal(size=len(rows))
    (scores := rows[["id"]].assign(score=1 / (1 + np.exp(-logits)))).to_csv(name, index=False)
    return scores.score.to_numpy()


def test_anyones_scores_get_the_metric_and_an_interval_by_group(rows):
    scores = write_scores("a.csv", rows, 1)
    result = egocache.evaluate("a.csv")
    assert result.map == pytest.approx(mean_average_precision(rows.label, scores))
    assert result.scores[0].map_interval[0] < result.map < result.scores[0].map_interval[1]
    assert not any(score.unknown_speakers for score in result.scores)  # the file has none to keep
    assert f"Scored a.csv on the cache {Path('cache').absolute()}" in result.describe()

    saved = pd.read_csv("a.csv", dtype=str).iloc[::-1].rename(columns={"score": " Score"})
    saved.assign(**{" Score": saved[" Score"].str.replace(".", ",")}).to_csv("b.csv", sep=";", encoding="utf-8-sig")
    assert egocache.evaluate("b.csv").map == pytest.approx(result.map)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda lines: lines[:-1], r"no score for m4-b:x:20000"),
        (lambda lines: [*lines, "m9:x:0-1,0.5"], r"lacks: m9:x:0-1\."),
        (lambda lines: [*lines, lines[1].split(",")[0] + ",0.5"], r"rows 2 and 202: the same id"),
        (lambda lines: [*lines[:-1], lines[-1].split(",")[0] + ",-3.2"], r"row 201: m4-b.* not logits"),
        (lambda lines: lines[:1], r"no score for split 'val'"),
    ],
)
def test_a_faulty_file_is_refused_by_name(rows, edit, complaint):
    write_scores("a.csv", rows, 1)
    Path("a.csv").write_text("\n".join(edit(Path("a.csv").read_text().splitlines())))
    with pytest.raises(InputError, match=complaint):
        egocache.evaluate("a.csv")


def test_an_ensemble_is_the_mean_of_its_members(rows):
    members = [write_scores(f"{seed}.csv", rows, 1, seed) for seed in range(2)]
    result = egocache.evaluate(["0.csv", "1.csv"], predictions="mean.csv")
    np.testing.assert_allclose(pd.read_csv("mean.csv").score, np.mean(members, axis=0))
    assert result.map == egocache.evaluate("mean.csv").map > egocache.evaluate("0.csv").map


def test_files_are_submitted_by_segment_or_utterance_id():
    for name, frames in ("a" * 32, [0, 2]), ("b" * 32, [1]):
        write_segment(Path("ego4d"), name, np.zeros(1600), dict.fromkeys(frames, Image.new("RGB", (224, 224))))
    egocache.ingest("ego4d")
    Path("one.csv").write_text(f"id,score\n{'a' * 32},0.25\n{'b' * 32},0.5\n")
    egocache.open().utterances[["id"]].assign(score=0.75).to_csv("two.csv")
    egocache.submit(["one.csv", "two.csv"], "out.json")
    results = json.loads(Path("out.json").read_text())["results"]
    assert [(row["frame_id"], row["score"]) for row in results] == [("0", 0.5), ("2", 0.5), ("1", 0.625)]
    with pytest.raises(InputError, match=r"one\.csv exists"):
        egocache.submit("two.csv", "one.csv")
    Path("one.csv").write_text(f"id,score\n{'a' * 32},0.25\n")
    with pytest.raises(InputError, match=f"no score for {'b' * 32}"):
        egocache.submit("one.csv", "out.json")


def test_gains_are_on_the_rows_that_all_share(rows):
    weak = write_scores("weak.csv", rows, 0.5)
    is_shared = (rows["clip"] != "m0-a").to_numpy()
    strong = write_scores("strong.csv", rows[is_shared], 3)
    result = egocache.compare("weak.csv", "strong.csv")
    first, second = (mean_average_precision(rows.label[is_shared], each) for each in (weak[is_shared], strong))
    assert [(row.name, row.map, row.gain) for row in result.rows] == [
        ("weak.csv", pytest.approx(first), 0),
        ("strong.csv", pytest.approx(second), pytest.approx(second - first)),
    ]
    assert 0 < result.rows[1].interval[0] < second - first < result.rows[1].interval[1]
    assert (result.shared_rows, result.groups) == (180, 5)
    assert "20 utterances lack a score from some model, and are left out for all: m0-a." in result.describe()


def test_seeds_of_one_model_make_one_row_and_two_groups_give_no_interval(learnable):
    for name, epochs in ("a", 1), ("b", 2):
        for seed in 0, 1:
            egocache.train_head("random", out=f"{name}-{seed}", settings={"epochs": epochs}, seed=seed)
    maps = [egocache.evaluate(f"b-{seed}").map for seed in (0, 1)]
    result = egocache.compare("a-0", "b-0", "a-1", "b-1")
    assert [(row.name, row.seeds) for row in result.rows] == [("a-*", 2), ("b-*", 2)]
    assert (result.rows[1].map, result.rows[1].map_sd) == pytest.approx((np.mean(maps), np.std(maps, ddof=1)))
    assert result.rows[1].interval is None
    for text in result.describe(), egocache.evaluate("a-0").describe():
        assert "No interval: it takes 4 independent groups of clips, and these rows come from 2." in text
    assert [row.name for row in egocache.compare("a-0", "a-1").rows] == ["a-0", "a-1"]
    with pytest.raises(InputError, match="a-0 was not cross-validated"):
        egocache.compare("a-0", "b-0", split="folds")


def test_names_stay_text_in_every_table(rows):
    write_scores("a.csv", rows, 1), write_scores("b.csv", rows, 2)
    for suffix in "tex", "md", "csv":
        egocache.compare("a.csv", "b.csv", names=["=1+1", AWKWARD_NAME], out=f"table.{suffix}")
    assert pd.read_csv("table.csv").name.tolist() == ["'=1+1", AWKWARD_NAME]
    assert r"| \[a\]\_b \& 50% #1 \$x^2\$ {c} \\input{d} \~\<\|\>-- \* |" in Path("table.md").read_text()
    assert (
        r"{[}a{]}\_b \& 50\% \#1 \$x\textasciicircum{}2\$ \{c\} \textbackslash{}input\{d\} "
        r"\textasciitilde{}\textless{}\textbar{}\textgreater{}-{}- {*} & $1$ & $"
    ) in Path("table.tex").read_text()
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, stdin=subprocess.DEVNULL)


def test_outputs_replace_only_their_own_unedited_files_and_are_checked_first(rows):
    write_scores("a.csv", rows, 1)
    labels = Path("data/utterances.csv").read_bytes()
    with pytest.raises(InputError, match=r"utterances\.csv exists"):
        egocache.evaluate("no-such-run", predictions="data/utterances.csv")
    with pytest.raises(InputError, match=r"utterances\.csv exists"):
        egocache.compare("no-such-run", "a.csv", out="data/utterances.csv")
    assert Path("data/utterances.csv").read_bytes() == labels
    for _ in range(2):
        egocache.evaluate("a.csv", predictions="out.csv")
    Path("out.csv").write_text(Path("out.csv").read_text() + "a note")
    with pytest.raises(InputError, match=r"out\.csv exists"):
        egocache.evaluate("a.csv", predictions="out.csv")


def test_data_with_no_video_has_no_curve_of_removed_faces():
    fabricated.build(Path(), stages=["landmark-pose"])
    run = egocache.train_head("social", settings={"epochs": 1, "final_epochs": 0}).run
    result = egocache.evaluate(run, robustness=True)
    assert "landmark-pose@" in result.inputs["pose"]
    assert (result.robustness.faces_removed, result.robustness.people) == ([], [])
    assert "faces removed" not in result.describe()
