"""The layout of a row that holds a tree of segments. Each kind of layer gets the fastest way that is exact for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from swiftrl.models.forward.attention.buckets import Bucketed, SpelledOut
from swiftrl.models.forward.attention.cascade import Cascade, cascade_suits
from swiftrl.models.forward.attention.interface import AttentionOptions
from swiftrl.models.forward.attention.mixers import Mixer
from swiftrl.models.forward.attention.recurrence import Recurrence
from swiftrl.models.forward.attention.segments import Segment
from swiftrl.models.forward.attention.variable_length import VariableLength, variable_length_works

_Plan = Bucketed | Cascade | SpelledOut | VariableLength


@dataclass(frozen=True)
class Spans:
    """Runs of tokens that see one another both ways, as an image's do in Gemma."""

    inside: Tensor
    """[tokens], in host memory. A span ends within the segment that it begins or goes on in."""
    windowed_only: bool
    """Whether layers with no window stay causal."""


@dataclass
class TreeLayout:
    segments: Sequence[Segment]
    """They are not empty, and cover the queries in order."""
    device: torch.device
    spans: Spans | None = None
    _plans: dict[Hashable, _Plan] = field(default_factory=dict)

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        output = self._plan(True, key, value, options).attend(query, key, value, options)
        if self.spans is None or (self.spans.windowed_only and not options.window):
            return output
        both_ways = self._plan(False, key, value, options).attend(query, key, value, options)
        return output.index_copy(0, self._span_places, both_ways)

    def recur(self, layer: Hashable, mixer: Mixer, states: Tensor) -> Tensor:
        return self._recurrence(mixer, states)[0]

    def _plan(self, causal: bool, key: Tensor, value: Tensor, options: AttentionOptions) -> _Plan:
        window, size, device = options.window, key.shape[2], self.device
        spelled_out = bool(options.softcap) or options.sinks is not None
        if (kind := (causal, spelled_out, window, size, value.shape[2], value.dtype)) not in self._plans:
            segments = self.segments if causal else self._span_segments
            fusable = causal and size == value.shape[2]
            # Planning may try the kernel, which an activation checkpoint must not take for the layer's own work.
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
                if spelled_out:
                    self._plans[kind] = SpelledOut(segments, window, causal, device)
                elif fusable and variable_length_works(device, value.dtype, size, bool(window)):
                    self._plans[kind] = VariableLength(segments, window, device)
                elif fusable and not window and cascade_suits(segments, device, value.dtype):
                    self._plans[kind] = Cascade(segments)
                else:
                    self._plans[kind] = Bucketed(segments, window, causal, device, value.dtype)
        return self._plans[kind]

    @cached_property
    def _span_segments(self) -> list[Segment]:
        assert self.spans is not None
        found = []
        for segment in self.segments:
            inside, outside = self.spans.inside[segment.own.start : segment.own.stop], torch.tensor([False])
            borders = inside.diff(prepend=outside, append=outside).nonzero().view(-1, 2).tolist()
            found += [segment.part(segment.own[start:stop]) for start, stop in borders]
        return found

    @cached_property
    def _span_places(self) -> Tensor:
        assert self.spans is not None
        return self.spans.inside.nonzero()[:, 0].to(self.device, non_blocking=True)

    @cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self.segments, self.device)
