"""The `social` head on AMI's addressee labels, beside the reference: the table in docs/social.md.

python benchmarks/social_ami.py AMI_TABLES --out DIR --reference ami_reference.py [--rows NAME...]

The reference script comes with the tables. Everything is kept in DIR, so repeating the command goes on from where it
stopped.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import egocache

GAZE = Path(__file__).parents[1] / "examples/gaze.py"
SEEDS = 0, 1, 2
ROWS = {
    "turns": {"words": False, "text": None, "gaze": None},
    "turns-words": {"text": None, "gaze": None},
    "turns-words-gaze": {"text": None},
    "turns-text": {"words": False, "gaze": None},
    "turns-text-gaze": {"words": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reference", type=Path, required=True, help="The script that fits gradient boosting")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    tables, cache = options.tables, options.out / "cache"

    print("The reference:", subprocess.check_output([sys.executable, options.reference, tables], text=True))
    egocache.extract(tables, stages=[str(GAZE)], settings={"gaze.file": tables / "gaze.csv"}, cache=cache)
    if any("text" not in ROWS[row] for row in options.rows):
        egocache.extract(stages=["roberta"], cache=cache)

    print("| Row | Val mAP | Seeds | Calibration error |\n|---|---|---|---|")
    for row in options.rows:
        runs = [
            egocache.train_head("social", out=options.out / f"{row}-{seed}", settings=ROWS[row], seed=seed, cache=cache)
            for seed in SEEDS
        ]
        results = {row: [run.val for run in runs]}
        if row == "turns-text-gaze":
            results["The same, with gaze withheld"] = [egocache.evaluate(run.run, without=["gaze"]) for run in runs]
        for name, scores in results.items():
            mean, seeds = fmean(each.map for each in scores), ", ".join(f"{each.map:.1f}" for each in scores)
            print(f"| {name} | {mean:.1f} | {seeds} | {max(each.calibration_error for each in scores):.3f} |")


if __name__ == "__main__":
    main()
