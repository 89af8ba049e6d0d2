"""The `social` head on AMI's addressee labels, beside gradient boosting: the table in docs/social.md.

python benchmarks/social_ami.py AMI_TABLES --out DIR [--fine-tuned WEIGHTS]

Everything is kept in DIR, so repeating the command goes on from where it stopped.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

import egocache
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import calibration_error, map_interval, mean_average_precision
from egocache.heads.scoring.scored_split import Scored

GAZE = Path(__file__).parents[1] / "examples/gaze.py"
SEEDS = 0, 1, 2


def boosted(cache: Path, with_gaze: bool) -> np.ndarray:
    """The reference: who spoke last, speaking times in the last 10 s, duration and gap, and where the speaker looks."""

    def table(split: str) -> tuple[np.ndarray, list]:
        data = egocache.open(cache).dataset(["gaze"], split, view=egocache.View(pool="mean"), turns=64)
        rows = []
        for _, features in data:
            (onset_s, *_), *turns = features["turns"].values
            start_s, end_s, who = np.array([[-99, -99, 2], *(turn for turn in turns if turn[0] < onset_s)]).T
            spoken_s = (end_s.clip(max=onset_s) - start_s.clip(min=-10)).clip(min=0)
            kind, last = who.clip(max=2), start_s.argmax()
            gaze = features["gaze"].values[0, 1:3] if features["gaze"].present[0] else [np.nan] * 2
            timing = [kind[last], *(spoken_s[kind == each].sum() for each in range(3)), -onset_s, onset_s - end_s[last]]
            rows.append([*timing, *(gaze if with_gaze else ())])
        return np.array(rows), [example.label for example in data.examples]

    model = HistGradientBoostingClassifier(max_iter=150, learning_rate=0.05, max_depth=4, random_state=0)
    return model.fit(*table("train")).predict_proba(table("val")[0])[None, :, 1]


def social(out: Path, name: str, settings: dict, without: tuple = ()) -> np.ndarray:
    """[seed, utterance]."""
    scores, cache = [], out / "cache"
    for seed in SEEDS:
        run = Run(
            egocache.train_head("social", out=out / f"{name}-{seed}", settings=settings, seed=seed, cache=cache).run
        )
        scored = Scored.of(
            run, egocache.open(cache), "val", "auto", labelled=True, skip_incomplete=False, without=without
        )
        scores.append(scored.utterance_scores)
    return np.array(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--fine-tuned", type=Path, help="The output of `egocache finetune roberta` on these tables")
    options = parser.parse_args()
    out, cache = options.out, options.out / "cache"

    def text(settings: dict) -> str:
        return egocache.extract(stages=["roberta"], settings=settings, cache=cache).recipes[-1]

    egocache.extract(
        options.tables, stages=[str(GAZE)], settings={"gaze.file": options.tables / "gaze.csv"}, cache=cache
    )
    frozen = text({})
    references = {False: boosted(cache, with_gaze=False), True: boosted(cache, with_gaze=True)}
    # Each row's scores, and whether it sees gaze, which decides its reference.
    rows = {
        "Gradient boosting": (references[False], False),
        "Gradient boosting, gaze": (references[True], True),
        "Turns alone": (social(out, "turns", {"text": None, "gaze": None}), False),
        "Turns, text": (social(out, "text", {"text": frozen, "gaze": None}), False),
        "Turns, text, gaze": (social(out, "gaze", {"text": frozen}), True),
        "The same, gaze withheld": (social(out, "gaze", {"text": frozen}, without=("gaze",)), False),
    }
    if options.fine_tuned:
        tuned = text({"roberta.model": str(options.fine_tuned)})
        rows["Turns, fine-tuned text"] = social(out, "tuned", {"text": tuned, "gaze": None}), False
        rows["Turns, fine-tuned text, gaze"] = social(out, "tuned-gaze", {"text": tuned}), True

    val = egocache.open(cache).dataset([], "val").examples
    labels, clips = [example.label for example in val], [example.clip for example in val]
    print("| Model | Val mAP | Seeds | Paired gain over boosting | Calibration error |\n|---|---|---|---|---|")
    for name, (scores, with_gaze) in rows.items():
        maps = [mean_average_precision(labels, each) for each in scores]
        low, high = np.mean([map_interval(labels, each, clips, references[with_gaze][0]) for each in scores], axis=0)
        error = max(calibration_error(labels, each) for each in scores)
        seeds = ", ".join(f"{value:.1f}" for value in maps)
        print(f"| {name} | {np.mean(maps):.1f} | {seeds} | {low:+.1f} to {high:+.1f} | {error:.3f} |")


if __name__ == "__main__":
    main()
