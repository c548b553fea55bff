from dataclasses import replace
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swiftrl.config.methods import DIVERGENCE_LOSSES, SMOOTHED_LOSSES, DpoLoss
from swiftrl.objectives.preference import LOSSES, SORTED_LOSSES, Pairs, divergence_scores, transport_partners

REFERENCE = torch.tensor([[-11.0, -11.5]])
WORKED = Pairs(torch.tensor([[-10.0, -12.0]]) - REFERENCE, REFERENCE, torch.tensor([[4.0, 5.0]]), beta=0.1)


@pytest.mark.parametrize(
    ("loss", "smoothing", "expected"), [("sigmoid", 0, 0.620957), ("sigmoid", 0.1, 0.635957), ("ipo", 0, 21.6225)]
)
def test_the_worked_example(loss, smoothing, expected):
    assert LOSSES[loss](replace(WORKED, smoothing=smoothing)).item() == pytest.approx(expected, abs=1e-5)


def test_the_settings_name_exactly_the_losses_that_exist():
    assert set(get_args(DpoLoss)) == set(LOSSES)


def test_label_smoothing_is_allowed_exactly_where_it_has_an_effect():
    little, much = replace(WORKED, smoothing=0.1), replace(WORKED, smoothing=0.3)
    assert {name for name, loss in LOSSES.items() if loss(little) != loss(much)} == SMOOTHED_LOSSES


def test_a_divergence_is_allowed_exactly_where_it_has_an_effect():
    reverse = replace(WORKED, smoothing=0.1)
    forward = replace(reverse, f_divergence="forward_kl")
    assert {name for name, loss in LOSSES.items() if loss(reverse) != loss(forward)} == DIVERGENCE_LOSSES


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [0.0, 300.0, -300.0])
def test_a_loss_and_its_gradient_are_finite_at_the_start_and_far_from_it(name, size):
    ratios = torch.tensor([[size, -size]], requires_grad=True)
    loss = LOSSES[name](replace(WORKED, ratios=ratios, smoothing=1e-3 if name == "exo_pair" else 0.0))
    assert loss.isfinite().all() and torch.autograd.grad(loss, ratios)[0].isfinite().all()


def test_the_alpha_divergence_runs_from_the_forward_kl_to_the_reverse():
    ratios = torch.tensor([[0.7, -1.2]], dtype=torch.float64)
    for alpha, name in ((0.0, "forward_kl"), (1.0, "reverse_kl"), (1 - 2e-6, "reverse_kl")):
        found = divergence_scores(ratios, "alpha_divergence", alpha)
        torch.testing.assert_close(found, divergence_scores(ratios, name, 0.5), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", sorted(SORTED_LOSSES))
@settings(derandomize=True, database=None, max_examples=20, deadline=None)
@given(seed=st.integers(0, 1000), count=st.integers(1, 7))
def test_a_sorted_loss_taken_a_pair_at_a_time_equals_sorting_them_all(name, seed, count):
    ratios, reference = 5 * torch.randn(2, count, 2, generator=torch.Generator().manual_seed(seed))
    ratios.requires_grad_()
    if name == "aot":
        first, second = ((sides[:, 0] - sides[:, 1]) for sides in (ratios + reference, reference))
    else:
        first, second = ratios.unbind(1)
    expected = -torch.nn.functional.logsigmoid(0.1 * (first.sort().values - second.sort().values)).sum()

    partners = transport_partners(ratios, reference)
    alone = [Pairs(ratios[[i]], reference[[i]], torch.ones(1, 2), 0.1, partners=partners[[i]]) for i in range(count)]
    found = sum(LOSSES[name](pair).sum() for pair in alone)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, ratios), torch.autograd.grad(expected, ratios))
