import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from swiftrl.groups.randomness import keyed_rng
from swiftrl.rollout.drafts import Draft
from swiftrl.rollout.interface import SamplingOptions
from swiftrl.rollout.stop_strings import StopStrings
from swiftrl.rollout.token_sampler import TokenSampler, truncate

DRAWS = 4000
NO_STRINGS = StopStrings((), None)


def draw_many(logits, banned=(), **options):
    drafts = [Draft(keyed_rng(0, row), 1) for row in range(DRAWS)]
    token_sampler = TokenSampler(SamplingOptions(1, 8, (), **options), (), banned, NO_STRINGS)
    token_sampler.draw(torch.tensor(logits).repeat(DRAWS, 1), drafts)
    token_sampler.finish()
    return drafts


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [8, 1, 4, 0.5, 2, 6, 3]),
        ({"temperature": 0.5}, [64, 1, 16, 0.25, 4, 36, 9]),
        ({"top_k": 3}, [8, 0, 4, 0, 0, 6, 0]),
        ({"top_p": 0.8}, [8, 0, 4, 0, 0, 6, 3]),
        ({"top_k": 3, "top_p": 0.7}, [8, 0, 0, 0, 0, 6, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    drafts = draw_many([math.log(w) for w in [8, 1, 4, 0.5, 2, 6, 3]], record_support=True, **options)
    expected = torch.tensor(weights) / sum(weights)
    shares = torch.tensor([draft.ids[0] for draft in drafts]).bincount(minlength=7) / DRAWS
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()
    for response in (draft.response() for draft in drafts[:20]):
        assert sorted(response.support.ids.tolist()) == expected.nonzero()[:, 0].tolist()
        assert response.sampler_logprobs.item() == pytest.approx(expected[response.ids].log().item(), abs=1e-5)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.integers(0, 1000), st.integers(0, 60), st.sampled_from([0.01, 0.3, 0.9, 0.99, 1.0]))
def test_supports_are_those_of_transformers(seed, top_k, top_p):
    logits = warped = 2 * torch.randn(3, 50, generator=torch.Generator().manual_seed(seed))
    for warper in [TopKLogitsWarper(top_k or 50), *[TopPLogitsWarper(top_p)] * (top_p < 1)]:
        warped = warper(None, warped)
    assert torch.equal(truncate(logits.softmax(-1), top_k, top_p) > 0, warped.isfinite())


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_banned_token_is_never_drawn(temperature):
    drafts = draw_many([1.0] * 4, banned=(0,), temperature=temperature)
    assert 0 not in {draft.ids[0] for draft in drafts}
    response = drafts[0].response()
    assert [-response.sampler_logprobs.item(), response.sampler_entropy.item()] == pytest.approx([math.log(3)] * 2)


@pytest.mark.parametrize(
    ("longest", "ignore_eos", "ids", "truncated"),
    [(3, False, [7, 9], False), (2, False, [7, 9], False), (1, False, [7], True), (3, True, [7, 9, 5], True)],
)
def test_a_response_ends_with_any_stop_token(longest, ignore_eos, ids, truncated):
    token_sampler, draft = (
        TokenSampler(SamplingOptions(1, longest, (), ignore_eos=ignore_eos), (2, 9), (), NO_STRINGS),
        Draft(keyed_rng(0), longest),
    )
    while not draft.done:
        token_sampler.draw(100 * torch.eye(10)[[[7, 9, 5][len(draft.ids)]]], [draft])
    assert (draft.response().ids.tolist(), draft.response().truncated) == (ids, truncated)
