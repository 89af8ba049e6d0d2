import numpy as np
import pytest

from egocache.heads.scoring.metrics import Jackknife, mean_average_precision


def draw(rng, groups, rows=40):
    """Labels, a weaker and a stronger model's scores, and groups, which differ in how hard they are."""
    group = np.arange(groups).repeat(rows)
    labels = rng.integers(2, size=len(group))
    weak = labels * rng.normal(1, 0.3, groups)[group] + rng.normal(size=len(group))
    return labels, weak, weak + labels * rng.normal(0.2, 0.15, groups)[group] + rng.normal(0, 0.4, len(group)), group


@pytest.mark.parametrize("groups", [4, 8])
def test_a_95_percent_interval_holds_the_truth_about_95_times_in_100(groups):
    rng = np.random.default_rng(0)
    labels, *models, _ = draw(rng, 5000)
    weak_map, strong_map = (mean_average_precision(labels, scores) for scores in models)
    truths, hits = np.array([weak_map, strong_map - weak_map]), []
    for _ in range(300):
        labels, *models, group = draw(rng, groups)
        weak, strong = (Jackknife.of(labels, scores, group) for scores in models)
        low, high = np.transpose([weak.score().interval, strong.gain_over(weak).interval])
        hits.append((low < truths) & (truths < high))
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)


def test_more_views_of_the_same_groups_do_not_narrow_it():
    labels, scores, _, groups = draw(np.random.default_rng(0), 10)
    once = Jackknife.of(labels, scores, groups).score()
    assert once.interval[0] < once.value < once.interval[1]
    views = (np.repeat(each, 4) for each in (labels, scores, groups))
    assert Jackknife.of(*views).score().interval == pytest.approx(once.interval)


def test_pairing_finds_a_gain_that_the_separate_intervals_hide():
    labels, scores, _, groups = draw(np.random.default_rng(0), 20)
    weak, strong = (Jackknife.of(labels, each, groups) for each in (scores, scores + 0.1 * labels))
    assert strong.score().interval[0] < weak.score().value
    assert 0 < strong.gain_over(weak).interval[0] < strong.gain_over(weak).value
    assert weak.gain_over(weak).interval == (0, 0)


def test_seeds_that_disagree_widen_the_gain():
    labels, scores, _, groups = draw(np.random.default_rng(0), 20)
    baseline = Jackknife.of(labels, scores, groups)
    steady, unsteady = (
        Jackknife.of(labels, [scores + lift * labels for lift in lifts], groups).gain_over(baseline)
        for lifts in ([0.2, 0.2, 0.2], [-0.2, 0.2, 0.6])
    )
    assert unsteady.interval[0] < 0 < steady.interval[0]


@pytest.mark.parametrize(
    ("labels", "scores", "groups", "reason"),
    [
        ([1, 0] * 3, [0.9, 0.1, 0.2, 0.3, 0.6, 0.7], [0, 0, 1, 1, 2, 2], "these rows come from 3"),
        ([1, 0] * 4, [0.9, 0.1] * 4, [0, 0, 1, 1, 2, 2, 3, 3], "cannot be measured"),
        ([1, 0, 0, 0], [0.5, 0.6, 0.4, 0.3], [0, 1, 2, 3], "fewer than two groups"),
    ],
)
def test_there_is_no_interval_where_none_can_be_trusted(labels, scores, groups, reason):
    jackknife = Jackknife.of(labels, scores, groups)
    for estimate in jackknife.score(), jackknife.gain_over(jackknife):
        assert estimate.interval is None
        assert reason in estimate.why_no_interval
