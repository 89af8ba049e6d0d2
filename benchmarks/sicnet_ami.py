"""SICNet's conversational branch on AMI's addressee labels: the table in docs/finetuning.md.

python benchmarks/sicnet_ami.py AMI_TABLES --out DIR [--rows NAME...]

Everything is kept in DIR, so repeating the command goes on from where it stopped.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import egocache
from egocache.cache_schema.dataset import select
from egocache.cache_schema.leaks import tuning_groups
from egocache.heads.runs.run import Run
from egocache.heads.scoring.metrics import mean_average_precision
from egocache.heads.scoring.models import score_split
from egocache.pipeline.backbones.roberta.dialogue import Age, Dialogue, Role

# Each row's settings: those of `finetune roberta`, or those of the frozen stage.
FINE_TUNED = {
    "fine-tuned": {},
    "fine-tuned-no-speakers": {"speakers": False},
    "fine-tuned-no-tokens": {"tokens": False},
}
FROZEN = {
    "frozen": {},
    "frozen-no-tokens": {"tokens": False},
    "frozen-0s": {"context_s": 0},
    "frozen-5s": {"context_s": 5},
    "frozen-15s": {"context_s": 15},
}
COUNTS = ["counts", "counts-no-speakers"]
ROWS = [*FINE_TUNED, *FROZEN, *COUNTS]


def score_counts(row: str, out: Path) -> np.ndarray:
    """No language model: a logistic regression on word counts by turn type, from the same turns and groups."""
    cache = egocache.open(out / "cache")
    dialogues = {
        clip.id: Dialogue({span: text for span, text, _ in cache.catalog.utterances[clip.id]}, clip.wearer)
        for clip in cache.catalog.clips.values()
    }

    def features(examples: list) -> np.ndarray:
        counts = np.zeros((len(examples), len(Role), len(Age)))
        for index, (clip, span, _) in enumerate(examples):
            for role, text, age in dialogues[clip].turns(span, 10):
                cell = (role, age) if row == "counts" else (Role.THIRD_PERSON if role == Role.SAME_SPEAKER else role, 0)
                counts[index, *cell] += 1 + len(text.split())
        return np.hstack(
            [np.log1p(counts.sum(2)), np.log1p(counts).reshape(len(counts), -1), np.ones((len(counts), 1))]
        )

    train, val = (select(cache, split, labelled=True, unknown_speakers=False) for split in ("train", "val"))
    held_out = tuning_groups(cache.catalog)
    train = [example for example in train if cache.clip(example.clip).group not in held_out]
    signed = features(train) * np.array([[2 * example.label - 1] for example in train])
    fitted = minimize(lambda w: np.logaddexp(0, -signed @ w).sum() + w @ w / 2, np.zeros(signed.shape[1]))
    return features(val) @ fitted.x


def score(row: str, out: Path, device: str) -> np.ndarray:
    if row in COUNTS:
        return score_counts(row, out)
    cache = out / "cache"
    if row in FINE_TUNED:
        egocache.finetune("roberta", out / "weights" / row, settings=FINE_TUNED[row], cache=cache, device=device)
    stage = FROZEN.get(row, {"model": str(out / "weights" / row)})
    settings = {f"roberta.{key}": value for key, value in stage.items()}
    egocache.extract(stages=["roberta"], settings=settings, cache=cache, device=device)
    run = egocache.train_head("sicnet", out=out / "runs" / row, settings={"visual": False}, cache=cache, device=device)
    scored = score_split([Run(run.run)], egocache.open(cache), "val", device)
    return scored.utterance_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("egocache").setLevel(logging.INFO)
    egocache.ingest(options.tables, cache=options.out / "cache")
    results = {row: score(row, options.out, options.device) for row in options.rows}

    val = select(egocache.open(options.out / "cache"), "val", labelled=True, unknown_speakers=False)
    print("| Row | Val mAP |\n|---|---|")
    for row, scores in results.items():
        print(f"| {row} | {mean_average_precision([example.label for example in val], scores):.1f} |")


if __name__ == "__main__":
    main()
