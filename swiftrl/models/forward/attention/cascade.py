"""Attention over segments on a CPU, with no copy of a long prefix and no mask.

A segment attends to itself, and all the tokens below an ancestor attend to that in one call. The parts are weighed by
their sums of exponentials (Milakov and Gimelshein 2018). Given the joint result, each has its ordinary backward pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swiftrl.models.forward.attention.interface import AttentionOptions
from swiftrl.models.forward.attention.segments import Segment

# SDPA's own kernels, since it does not return the sums.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# Below this mean prefix, copies cost less than a call a segment.
_LEAST_PREFIX = 512


class _Block(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def _by_head(states: Tensor, places: slice, key_heads: int) -> Tensor:
    """[key heads, heads of each, tokens, ...]. The backward kernel has a thread only for each head of keys it sees."""
    return states[places].unflatten(1, (key_heads, -1)).movedim(0, 2)


def _operands(block: _Block, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    queries = _by_head(query, block.queries, key.shape[1])
    shared = (_by_head(states, block.keys, key.shape[1]).expand(*queries.shape[:2], -1, -1) for states in (key, value))
    return [queries, *shared]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float) -> Tensor:
        output, log_sums = query.new_zeros(query.shape), query.new_full(query.shape[:2], -torch.inf)
        for block in blocks:
            part, own = _FORWARD(*_operands(block, query, key, value), is_causal=block.causal, scale=scale)
            so_far, joint = (_by_head(whole, block.queries, key.shape[1]) for whole in (output, log_sums))
            joint.copy_(joint.logaddexp(own))
            so_far.lerp_(part, (own - joint).exp_()[..., None])
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, output, log_sums), gradient = ctx.saved_tensors, gradients[0].contiguous()
        to_query, to_key, to_value = (states.new_zeros(states.shape) for states in inputs)
        key_heads = to_key.shape[1]
        for block in ctx.blocks:
            given, *results = (_by_head(whole, block.queries, key_heads) for whole in (gradient, output, log_sums))
            of_query, *others = _BACKWARD(
                given, *_operands(block, *inputs), *results, 0.0, block.causal, scale=ctx.scale
            )
            _by_head(to_query, block.queries, key_heads).add_(of_query)
            for total, part in zip((to_key, to_value), others, strict=True):
                total[block.keys] += part.sum(1).transpose(0, 1)
        return to_query, to_key, to_value, None, None


class Cascade:
    def __init__(self, segments: Sequence[Segment]) -> None:
        """`segments` cover the queries in order."""
        below: dict[range, list[slice]] = defaultdict(list)
        self.blocks: list[_Block] = []
        for segment in segments:
            own = slice(segment.own.start, segment.own.stop)
            self.blocks.append(_Block(own, own, True))
            for run in filter(None, segment.runs()[:-1]):
                start = below[run].pop().start if below[run] and below[run][-1].stop == own.start else own.start
                below[run].append(slice(start, own.stop))
        self.blocks += [_Block(q, slice(run.start, run.stop), False) for run, queries in below.items() for q in queries]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        inputs = (states.contiguous() for states in (query, key, value))
        return _Attention.apply(*inputs, self.blocks, options.scale or query.shape[2] ** -0.5)


def cascade_suits(segments: Sequence[Segment], device: torch.device, dtype: torch.dtype) -> bool:
    long = sum(segment.prefix() for segment in segments) >= _LEAST_PREFIX * len(segments)
    return long and device.type == "cpu" and dtype == torch.float32
