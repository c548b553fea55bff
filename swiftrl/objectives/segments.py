"""Flat per-token tensors, cut into responses by their lengths."""

from collections.abc import Sequence

import torch
from torch import Tensor


def spread(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """[responses] -> [tokens]: each token gets its response's value."""
    repeats = torch.tensor(lengths, dtype=torch.int64).to(values.device, non_blocking=True)
    return values.repeat_interleave(repeats, dim=0, output_size=sum(lengths))


def sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """[tokens] -> [responses]. Added up in float64, since a float32 running sum drifts over thousands of tokens."""
    owner = spread(torch.arange(len(lengths), device=values.device), lengths)
    return values.new_zeros(len(lengths), dtype=torch.float64).index_add(0, owner, values.double()).to(values.dtype)


def means(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return sums(values, lengths) / torch.tensor(lengths).to(values.device, non_blocking=True)
