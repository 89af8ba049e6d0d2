"""SICNet's conversational branch on AMI's addressee labels: the table in docs/text.md.

python benchmarks/sicnet_ami.py AMI_TABLES --out DIR [--rows NAME...]

Everything is kept in DIR, so repeating the command goes on from where it stopped.
"""

import argparse
import logging
from pathlib import Path

import egocache
from egocache.heads.metrics import map_interval, mean_average_precision
from egocache.heads.run import Run
from egocache.heads.scored import Scored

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


def score(row: str, out: Path, device: str) -> Scored:
    cache = out / "cache"
    if row in FINE_TUNED:
        egocache.finetune("roberta", out / "weights" / row, settings=FINE_TUNED[row], cache=cache, device=device)
    stage = FROZEN.get(row, {"model": str(out / "weights" / row)})
    settings = {f"roberta.{key}": value for key, value in stage.items()}
    egocache.extract(stages=["roberta"], settings=settings, cache=cache, device=device)
    run = egocache.train_head("sicnet", out=out / "runs" / row, settings={"visual": False}, cache=cache, device=device)
    return Scored.of(Run(run.run), egocache.open(cache), "val", device, labelled=True, skip_incomplete=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=[*FINE_TUNED, *FROZEN], default=[*FINE_TUNED, *FROZEN])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("egocache").setLevel(logging.INFO)
    egocache.ingest(options.tables, cache=options.out / "cache")
    results = {row: score(row, options.out, options.device) for row in options.rows}

    first = results[options.rows[0]]
    labels, clips = first.labels, [example.clip for example in first.data.examples]
    print(f"| Row | Val mAP | 95% interval | Paired difference from {options.rows[0]} |\n|---|---|---|---|")
    for row, scored in results.items():
        scores = scored.utterance_scores
        low, high = map_interval(labels, scores, clips)
        least, most = map_interval(labels, scores, clips, baseline=first.utterance_scores)
        value = mean_average_precision(labels, scores)
        print(f"| {row} | {value:.1f} | {low:.1f} to {high:.1f} | {least:+.1f} to {most:+.1f} |")


if __name__ == "__main__":
    main()
