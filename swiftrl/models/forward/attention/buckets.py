"""Attention over segments on any device: those of about the same size are padded into one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from swiftrl.models.forward.attention.interface import AttentionOptions
from swiftrl.models.forward.attention.segments import Segment

# Padded query-key pairs that are cheaper to compute than one more attention call is to make.
_CALL_COST = 4096
# Under a window, a segment is cut into runs of the window's length, or of this.
_LEAST_RUN = 128
# Query-key pairs whose scores exist at once, for each head, where they are spelled out.
_MOST_PAIRS = 1 << 21


@dataclass(frozen=True)
class _Bucket:
    """Segments as rows, padded on the right by repeating their last tokens."""

    queries: Tensor
    """[rows, queries]: their places."""
    keys: Tensor
    """[rows, keys]"""
    own_key: Tensor
    """[rows or 1, 1, queries, 1]: where each query is among its row's keys."""
    last_key: Tensor
    """Likewise, the last key that it sees."""

    @classmethod
    def of(cls, members: Sequence[Segment], window: int | None, causal: bool, device: torch.device) -> "_Bucket":
        def padded(rows: list[Tensor], width: int) -> Tensor:
            return torch.stack([row[torch.arange(width).clamp(max=len(row) - 1)] for row in rows])

        lengths, prefixes = [len(s.own) for s in members], [s.prefix(window) for s in members]
        queries = padded([torch.arange(s.own.start, s.own.stop) for s in members], max(lengths))
        keys = padded([s.path(window) for s in members], max(prefixes) + max(lengths))
        starts = torch.tensor(prefixes[:1] if causal and len(set(prefixes)) == 1 else prefixes)[:, None]
        own = last = starts + torch.arange(max(lengths))
        if not causal:
            last = torch.maximum(own, starts + torch.tensor(lengths)[:, None] - 1)
        parts = (queries, keys, own[:, None, :, None], last[:, None, :, None])
        return cls(*(part.to(device, non_blocking=True) for part in parts))

    def hidden(self, window: int | None) -> Tensor:
        """[rows or 1, 1, queries, keys]"""
        key = torch.arange(self.keys.shape[1], device=self.keys.device)
        return key > self.last_key if window is None else (key > self.last_key) | (key <= self.own_key - window)


def _plan(
    segments: Sequence[Segment], window: int | None, causal: bool, device: torch.device, most_pairs: float = torch.inf
) -> tuple[list[_Bucket], Tensor]:
    """The buckets, and where in their padded outputs each of the segments' tokens is."""
    groups: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda s: (not s.prefix(window), -len(s.own), -s.prefix(window))):
        if groups and bool(groups[-1][0].prefix(window)) == bool(segment.prefix(window)):
            members = [*groups[-1], segment]
            queries = len(members[0].own)
            padded = len(members) * queries * (queries + max(s.prefix(window) for s in members))
            needed = sum(len(s.own) * (len(s.own) + s.prefix(window)) for s in members)
            if padded <= min(1.2 * needed + _CALL_COST, most_pairs):
                groups[-1] = members
                continue
        groups.append([segment])
    places, start = {}, 0
    for members in groups:
        for segment in members:
            places[segment] = start + torch.arange(len(segment.own))
            start += len(members[0].own)
    index = torch.cat([places[segment] for segment in segments]).to(device, non_blocking=True)
    return [_Bucket.of(members, window, causal, device) for members in groups], index


class Bucketed:
    """One SDPA call for all segments of about the same size, so that calls follow the lengths and not the groups."""

    def __init__(
        self, segments: Sequence[Segment], window: int | None, causal: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Unless `causal`, a token sees all of its own segment."""
        if window and causal:
            segments = [run for segment in segments for run in segment.cut(max(window, _LEAST_RUN))]
        self.buckets, self.output_index = _plan(segments, window, causal, device)
        self.query_index = torch.cat([bucket.queries.flatten() for bucket in self.buckets])
        self.key_index = torch.cat([bucket.keys.flatten() for bucket in self.buckets])

        def bias(bucket: _Bucket) -> Tensor | None:
            if causal and bucket.queries.shape[1] == bucket.keys.shape[1] <= (window or torch.inf):
                return None
            hidden = bucket.hidden(window)
            return torch.zeros(hidden.shape, device=device, dtype=dtype).masked_fill(hidden, -torch.inf)

        self.biases = [bias(bucket) for bucket in self.buckets]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        arguments = (query, key, value, options.scale)
        if torch.is_grad_enabled() and len(self.key_index) * key.shape[1] > 2 * len(query) * query.shape[1]:
            # Each response gets a copy of its prompt's keys and values. Where those are far the most, none is kept.
            return checkpoint(self._attend, *arguments, use_reentrant=False, preserve_rng_state=False)
        return self._attend(*arguments)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries = query.index_select(0, self.query_index).split([b.queries.numel() for b in self.buckets])
        key_sizes = [b.keys.numel() for b in self.buckets]
        keys, values = (states.index_select(0, self.key_index).split(key_sizes) for states in (key, value))
        outputs = []
        for bucket, bias, *states in zip(self.buckets, self.biases, queries, keys, values, strict=True):
            q, k, v = (part.unflatten(0, (len(bucket.keys), -1)).transpose(1, 2) for part in states)
            output = scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.output_index)


class SpelledOut:
    """For soft caps and sinks, which SDPA lacks. Scores are made a bucket at a time, and again in the backward pass."""

    def __init__(self, segments: Sequence[Segment], window: int | None, causal: bool, device: torch.device) -> None:
        def runs(segment: Segment) -> list[Segment]:
            keys = min(segment.prefix() + len(segment.own), 2 * (window or _MOST_PAIRS))
            most = min(_MOST_PAIRS // keys, max(window, _LEAST_RUN) if window else isqrt(_MOST_PAIRS))
            return segment.cut(max(most, 1)) if causal else [segment]

        parts = [run for segment in segments for run in runs(segment)]
        self.buckets, self.output_index = _plan(parts, window, causal, device, _MOST_PAIRS)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        def of(bucket: _Bucket) -> Tensor:
            arguments = (bucket, query, key, value, options)
            if not torch.is_grad_enabled():
                return _spell_out(*arguments)
            return checkpoint(_spell_out, *arguments, use_reentrant=False, preserve_rng_state=False)

        return torch.cat([of(bucket) for bucket in self.buckets]).index_select(0, self.output_index)


def _spell_out(bucket: _Bucket, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    def by_row(states: Tensor, places: Tensor) -> Tensor:
        return states.index_select(0, places.flatten()).unflatten(0, places.shape)

    key_heads = key.shape[1]
    queries = by_row(query, bucket.queries).unflatten(2, (key_heads, -1))
    scores = torch.einsum("rqhgd,rkhd->rhgqk", queries, by_row(key, bucket.keys)).float()
    scores = scores * (options.scale or query.shape[2] ** -0.5)
    weights = options.weights(scores, bucket.hidden(options.window)[:, None], (key_heads, -1, 1, 1))
    output = torch.einsum("rhgqk,rkhd->rqhgd", weights.to(value.dtype), by_row(value, bucket.keys))
    return output.flatten(2, 3).flatten(0, 1)
