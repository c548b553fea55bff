import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swiftrl.objectives import ranking

SCORES = torch.tensor([1.0, 0.2, -0.5, 0.3, 0.9, 2.0])
LABELS = [[0, -5, -5], [3, 1, 4]]
MARGINS = ranking.pair_margins(SCORES, LABELS)


def test_the_worked_examples_loss_and_accuracies():
    assert len(MARGINS) == 5 and (MARGINS > 0).sum() == 4
    assert ranking.ranking_loss(MARGINS).mean().item() == pytest.approx(0.413025, abs=1e-6)
    first_two = torch.cat([ranking.first_two_margins(*row) for row in zip(SCORES.split(3), LABELS, strict=True)])
    assert (first_two > 0).tolist() == [True, False]


def test_the_worked_examples_calibration():
    expected = {"ece": 0.084556, "ace": 0.098538, "mce": 0.168445}
    assert ranking.calibration(MARGINS, 5).errors == pytest.approx(expected, abs=1e-6)
    assert ranking.calibration(MARGINS, 2, "quantile").errors["ece"] == pytest.approx(0.050200, abs=1e-6)


def test_a_probability_on_an_inner_edge_falls_in_the_lower_bin():
    assert ranking.calibration(torch.tensor([0.0, 2.0]), 2).count.tolist() == [3, 1]


def test_ties_give_no_pair_and_a_loss_of_zero():
    scores = torch.tensor([0.3, 0.9], requires_grad=True)
    loss = ranking.ranking_loss(ranking.pair_margins(scores, [[1, 1]])).sum()
    assert loss == 0 and not torch.autograd.grad(loss, scores)[0].any()


@pytest.mark.parametrize(
    ("labels", "scale", "expected"),
    [
        ([-10, -0.5, 0], True, [False, True, True]),
        ([0, 9, 10], True, [False, False, True]),
        ([2, 2], True, [False, False]),
        ([0.9, 0.95, 7], False, [False, True, True]),
    ],
)
def test_the_best_responses_exceed_the_threshold(labels, scale, expected):
    assert ranking.best_responses(labels, 0.9, scale) == expected


@settings(derandomize=True, database=None, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.integers(-3, 3), min_size=2, max_size=5), max_size=4))
def test_pairs_stay_within_a_row_and_do_not_depend_on_an_offset(labels):
    flat = [(row, label) for row, own in enumerate(labels) for label in own]
    expected = [
        [i, j]
        for (i, (row, better)), (j, (other, worse)) in itertools.permutations(enumerate(flat), 2)
        if row == other and better > worse
    ]
    assert ranking.ranked_pairs(labels).tolist() == expected
    assert ranking.ranked_pairs([[label + 100 for label in row] for row in labels]).tolist() == expected
