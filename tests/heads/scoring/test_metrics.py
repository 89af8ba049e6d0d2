import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from egocache.heads.scoring.metrics import accuracy, calibration_error, map_interval, mean_average_precision


def official(labels, scores):
    """The benchmark's definition, row by row."""

    def average_precision(hits, scores):
        ranked = [hit for _, hit in sorted(zip(scores, hits, strict=True), reverse=True)]
        precision = [sum(ranked[: row + 1]) / (row + 1) for row in range(len(ranked))]
        return sum(max(precision[row:]) for row, hit in enumerate(ranked) if hit) / sum(ranked)

    return 50 * (average_precision(labels, scores) + average_precision([1 - x for x in labels], [-s for s in scores]))


def test_a_worked_example():
    # Positives are ranked 1, 4 and 5: precisions 1, 2/4 and 3/5, and the second is raised to the third.
    # From the other end, negatives are ranked 1, 4 and 5 too.
    assert mean_average_precision([1, 0, 0, 1, 1, 0], [0.9, 0.8, 0.7, 0.6, 0.5, 0.4]) == pytest.approx(100 * 2.2 / 3)
    assert accuracy([1, 0, 0, 1], [0.5, 0.49, 0.5, 0.9]) == 75


@given(st.lists(st.integers(0, 1), min_size=2, max_size=40), st.randoms(use_true_random=False))
def test_it_equals_the_official_metric_without_ties(labels, random):
    assume(0 < sum(labels) < len(labels))
    scores = random.sample(range(100), len(labels))
    assert mean_average_precision(labels, scores) == pytest.approx(official(labels, scores))


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0.1, 0.5, 0.9])), min_size=2), st.randoms())
def test_ties_do_not_depend_on_row_order(rows, random):
    shuffled = random.sample(rows, len(rows))
    assert mean_average_precision(*np.transpose(rows)) == mean_average_precision(*np.transpose(shuffled))


def test_constant_scores_are_chance_and_one_class_has_no_score():
    assert mean_average_precision([1, 1, 1, 0], [0.3] * 4) == 50
    assert mean_average_precision([1, 1], [0.3, 0.4]) is None


def test_the_interval_resamples_clips_not_rows():
    rng = np.random.default_rng(0)
    labels, clips = rng.integers(0, 2, 200), np.arange(200) // 10
    scores = labels + rng.normal(size=200)
    low, high = map_interval(labels, scores, clips)
    assert low < mean_average_precision(labels, scores) < high
    assert 5 < high - low < 25
    assert map_interval(*(np.repeat(each, 30) for each in (labels, scores, clips))) == pytest.approx((low, high))
    assert map_interval(labels, scores, np.zeros(200)) is None


def test_calibration_error_weighs_each_bin_by_its_rows():
    assert calibration_error([1, 1, 0, 1, 0], [0.95, 1.0, 0.9, 0.25, 0.25]) == pytest.approx((0.85 + 0.5) / 5)


def test_a_paired_interval_is_of_the_gain():
    rng = np.random.default_rng(0)
    labels, clips = rng.integers(2, size=400), np.arange(400) // 20
    weak = labels + rng.normal(0, 2, 400)
    assert map_interval(labels, weak, clips, baseline=weak) == (0, 0)
    gain = mean_average_precision(labels, weak + 0.3 * labels) - mean_average_precision(labels, weak)
    low, high = map_interval(labels, weak + 0.3 * labels, clips, baseline=weak)
    assert 0 < low < gain < high < low + 3
