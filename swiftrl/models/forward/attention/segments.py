"""A run of tokens in a row, and the runs that it goes on from."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens that attends causally to itself, and to all of its ancestors."""

    own: range
    parent: "Segment | None" = None
    """An earlier segment of the row, or the start of one."""

    def runs(self) -> list[range]:
        """Its ancestors' tokens, from the root, and then its own."""
        segment, runs = self, [self.own]
        while segment.parent is not None:
            segment = segment.parent
            runs.append(segment.own)
        return runs[::-1]

    def path(self, window: int | None = None) -> Tensor:
        """The places of its ancestors' tokens, as far back as its first token sees, then of its own."""
        places = torch.cat([torch.arange(run.start, run.stop) for run in self.runs()])
        return places[self._earlier - self.prefix(window) :]

    @cached_property
    def _earlier(self) -> int:
        return sum(map(len, self.runs())) - len(self.own)

    def prefix(self, window: int | None = None) -> int:
        """How many of its ancestors' tokens its first one sees."""
        return self._earlier if window is None else min(self._earlier, window - 1)

    def part(self, own: range) -> "Segment":
        """Some of its tokens, as a segment that goes on from those before them."""
        if own.start == self.own.start:
            return Segment(own, self.parent)
        return Segment(own, Segment(range(self.own.start, own.start), self.parent))

    def cut(self, most: int) -> list["Segment"]:
        return [self.part(self.own[start : start + most]) for start in range(0, len(self.own), most)]
