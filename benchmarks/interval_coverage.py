"""How often a 95% interval holds the true mAP, and the true gain, on simulated scores. Every result is synthetic.

Groups differ in size, in their share of positives, in how hard they are, and in how much the second model gains. The
truth is the score on 200,000 groups. A percentile bootstrap of the same groups is shown beside the jackknife.
"""

import argparse

import numpy as np
from scipy.special import expit

from egocache.heads.scoring.metrics import Jackknife, Ranking, mean_average_precision

SEED_SD = 0.05  # of how far a seed sets the classes apart, which is about 1 mAP
BOOTSTRAP_DRAWS = 200


def simulate(rng: np.random.Generator, groups: int, rows: int, seeds: int, seed_sd: float) -> tuple[np.ndarray, ...]:
    """Labels [row], scores [model, seed, row] and groups [row]. A group has about `rows` rows."""
    group = np.repeat(np.arange(groups), np.ceil(rows * rng.lognormal(0, 0.5, groups)).astype(int))
    labels = rng.random(len(group)) < expit(rng.normal(0, 0.5, groups))[group]
    ease, gain = rng.normal(1, 0.25, groups)[group], rng.normal(0.15, 0.1, groups)[group]
    distance = np.stack([ease, ease + gain])[:, None] + rng.normal(0, seed_sd, (2, seeds, 1))
    noise = 0.9 * rng.normal(size=len(group)) + 0.4 * rng.normal(size=distance.shape)
    return labels, distance * (labels - 0.5) + noise + rng.normal(0, 0.2, groups)[group], group


def bootstrap(rng: np.random.Generator, labels: np.ndarray, scores: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The percentile intervals of the first model's mAP and of the second's gain, for one seed."""
    count, rankings = group.max() + 1, [Ranking(labels, model[0]) for model in scores]
    weights = rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS)[:, group]
    first, second = np.array([[each.mean_average_precision(row) for row in weights] for each in rankings], float)
    return np.nanpercentile([first, second - first], [2.5, 97.5], axis=1).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=50, help="In a typical group")
    parser.add_argument("--bootstrap-trials", type=int, default=200, help="Fewer, since it is slow")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    # An error in the truth counts against every trial, so it must be far smaller than the narrowest interval.
    populations = (simulate(rng, 20_000, 50, seeds=1, seed_sd=0) for _ in range(10))
    maps = [[mean_average_precision(labels, model[0]) for model in scores] for labels, scores, _ in populations]
    first, second = np.mean(maps, axis=0)
    truths = np.array([first, second - first])
    print(f"True mAP {first:.1f}, and true gain {second - first:.1f}. Coverage in {options.trials} trials:")
    print("| Groups | mAP | Gain | Gain, 3 seeds | Bootstrap: mAP | Bootstrap: gain |\n|---|---|---|---|---|---|")
    for groups in 4, 6, 10, 20, 50:
        hits, bootstrap_hits = [], []
        for trial in range(options.trials):
            labels, scores, group = simulate(rng, groups, options.rows, seeds=1, seed_sd=0)
            one, other = (Jackknife.of(labels, model, group) for model in scores)
            if trial < options.bootstrap_trials:
                low, high = bootstrap(rng, labels, scores, group).T
                bootstrap_hits.append((low <= truths) & (truths <= high))
            labels, scores, group = simulate(rng, groups, options.rows, seeds=3, seed_sd=SEED_SD)
            seeded, seeded_other = (Jackknife.of(labels, model, group) for model in scores)
            estimates = one.score(), other.gain_over(one), seeded_other.gain_over(seeded)
            low, high = np.transpose([each.interval or (np.nan, np.nan) for each in estimates])
            hits.append((low <= truths[[0, 1, 1]]) & (truths[[0, 1, 1]] <= high))
        shares = [*np.mean(hits, axis=0), *np.mean(bootstrap_hits, axis=0)]
        print(f"| {groups} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
