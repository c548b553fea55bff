import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swiftrl.groups.sampling_mask import SamplingMask

ROWS = [[1, 3], [4, 2], [5, 6, 7]]
supports = st.lists(st.lists(st.integers(0, 19), min_size=1, max_size=6, unique=True), min_size=1, max_size=6)


def rows_of(mask):
    return [row.tolist() for row in mask.ids.split(mask.widths.tolist())] if len(mask) else []


def test_selected_rows_give_a_dense_window():
    dense = SamplingMask.from_rows(ROWS).select([2, 0]).dense(4, 8)
    assert dense.tolist() == [[False, True, True, True], [False, False, False, False]]


@pytest.mark.parametrize("nothing", [[], torch.zeros(0, dtype=torch.int64)])
def test_no_rows_can_be_selected(nothing):
    mask = SamplingMask.from_rows(ROWS).select(nothing)
    assert len(mask) == 0
    assert mask.dense(0, 5).shape == (0, 5)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(supports, supports, st.data())
def test_a_mask_behaves_as_a_list_of_lists(first, second, data):
    rows = first + second
    order = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=8))
    start = data.draw(st.integers(0, 19))
    mask = SamplingMask.concatenate([SamplingMask.from_rows(first), SamplingMask.from_rows(second)]).select(order)
    assert rows_of(mask) == [rows[i] for i in order]
    assert mask.dense(start, 20).tolist() == [[token in rows[i] for token in range(start, 20)] for i in order]
    mask.check(torch.tensor([rows[i][-1] for i in order], dtype=torch.int64))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: SamplingMask(torch.tensor([1, 2]), None), "2 ids but no offsets"),
        (lambda _: SamplingMask(torch.tensor([1, 2]), torch.tensor([0, 3])), "0 to 3, but it has 2 ids"),
        (lambda _: SamplingMask.from_rows([[1], []]), "row 1 of 2 .* empty support"),
        (lambda mask: mask.check(torch.tensor([1, 4])), "3 rows, but the response has 2 tokens"),
        (lambda mask: mask.check(torch.tensor([1, 3, 5])), "token 3 at position 1 is outside"),
        (lambda mask: mask.select([3]), "index 3 is out of range .* 3 rows"),
        (lambda mask: mask.select([-1]), "index -1 is out of range"),
        (lambda mask: mask.select([0.0]), "one-dimensional integers"),
        (lambda mask: mask.select([[0]]), "one-dimensional integers"),
        (lambda mask: mask.select([True, False, True]), "one-dimensional integers"),
    ],
)
def test_a_mistake_is_refused_with_the_numbers_that_disagree(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(SamplingMask.from_rows(ROWS))


def test_one_wide_row_costs_only_its_own_width():
    mask = SamplingMask.from_rows([torch.arange(100_000), *[[7]] * 999]).select(torch.arange(1000).flip(0))
    assert (mask.ids.numel(), mask.ids.dtype, mask.offsets.numel()) == (100_999, torch.int32, 1001)
