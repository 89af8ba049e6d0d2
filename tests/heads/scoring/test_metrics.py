import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from egocache.heads.scoring.metrics import accuracy, calibration_error, mean_average_precision
from egocache.support.errors import InputError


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


@pytest.mark.parametrize(("labels", "scores"), [([1, 0], [0.5]), ([1, -1], [0.5, 0.4]), ([1, 0], [0.5, np.nan])])
def test_rows_that_are_not_labels_and_scores_are_refused(labels, scores):
    with pytest.raises(InputError):
        mean_average_precision(labels, scores)


def test_calibration_error_weighs_each_bin_by_its_rows():
    assert calibration_error([1, 1, 0, 1, 0], [0.95, 1.0, 0.9, 0.25, 0.25]) == pytest.approx((0.85 + 0.5) / 5)
