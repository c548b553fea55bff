import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swiftrl.groups import Group, Prompt, Response
from swiftrl.models.forward.batching import TokenBudget, forward_tokens, micro_batches
from tests.plain import episode

shapes = st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=5)), max_size=6)


def group(prompt, responses):
    return Group(None, Prompt(torch.arange(prompt)), tuple(Response(torch.arange(length)) for length in responses))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(shapes, st.integers(1, 80), st.booleans(), st.booleans(), st.integers(1, 2))
def test_every_response_runs_once_in_order_and_within_the_budget(shape, limit, shared, split, copies):
    groups = [group(*each) for each in shape]
    batches = micro_batches(groups, TokenBudget(limit, limit), shared, split, copies)
    seen = [[] for _ in groups]
    for batch in batches:
        for owner, part in zip(batch.owners, batch.groups, strict=True):
            seen[owner] += part.responses
            assert split or part is groups[owner]
        indivisible = len(batch.groups) == 1 and (not split or len(batch.groups[0].responses) == 1)
        assert indivisible or copies * forward_tokens(batch.groups, shared) <= limit
    assert seen == [list(each.responses) for each in groups]


def test_a_forward_without_gradient_packs_more_but_keeps_the_limit():
    assert [TokenBudget(limit, 300).without_gradient() for limit in (4096, 400)] == [
        TokenBudget(4096, 600),
        TokenBudget(400, 400),
    ]


def test_a_shared_prompt_costs_once_and_rows_cost_their_padding():
    groups = [group(10, [1, 4]), group(10, [2]), group(3, [1])]
    assert (forward_tokens(groups, shared=True), forward_tokens(groups, shared=False)) == (10 + 3 + 8, 4 * 14)


def test_observations_count():
    groups = [Group(None, Prompt(torch.arange(10)), (episode([1], Prompt(torch.arange(5)), [2]), episode([3])))]
    assert (forward_tokens(groups, shared=True), forward_tokens(groups, shared=False)) == (10 + 7 + 1, 2 * 17)


@pytest.mark.parametrize(
    ("start", "limit", "sizes"),
    [
        # A group has 10 tokens of its own, and its two copies of the start weigh an eighth of that.
        (320, 4096, [8]),
        (320, 330 + 2 * (10 + 40), [3, 3, 2]),
        (320, 330 + 2 * (10 + 40) - 1, [2] * 4),
        (32, 4096, [6, 2]),
        (0, 4096, [5, 3]),
    ],
)
def test_a_common_start_counts_little_against_the_limit_and_raises_the_target(start, limit, sizes):
    groups = [Group(None, Prompt(torch.tensor([0] * start + [row] * 9)), (episode([row]),)) for row in range(1, 9)]
    assert [len(batch.groups) for batch in micro_batches(groups, TokenBudget(limit, 50), True, split=False)] == sizes
