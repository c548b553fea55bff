"""The ids that each sampled token could have been, as a ragged array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def _is_index(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """Row i, the support of response token i, is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Tensor
    """[total width], int32"""
    offsets: Tensor
    """[rows + 1], int64"""

    def __post_init__(self) -> None:
        if self.offsets is None or len(self.offsets) == 0:
            raise ValueError(f"a sampling mask has {len(self.ids)} ids but no offsets")
        if not (_is_index(self.ids) and _is_index(self.offsets)):
            raise ValueError("a sampling mask's ids and offsets must be one-dimensional integers")
        first, last = int(self.offsets[0]), int(self.offsets[-1])
        if first != 0 or last != len(self.ids):
            raise ValueError(f"a sampling mask's offsets run from {first} to {last}, but it has {len(self.ids)} ids")
        if len(empty := (self.widths <= 0).nonzero()):
            raise ValueError(f"row {int(empty[0])} of {len(self)} in a sampling mask has an empty support")

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int] | Tensor]) -> SamplingMask:
        ids = [torch.as_tensor(row, dtype=torch.int32) for row in rows]
        offsets = torch.tensor([0, *map(len, ids)]).cumsum(0)
        return cls(torch.cat(ids) if ids else torch.zeros(0, dtype=torch.int32), offsets)

    @classmethod
    def concatenate(cls, masks: Sequence[SamplingMask]) -> SamplingMask:
        widths = torch.cat([torch.zeros(1, dtype=torch.int64), *(mask.widths for mask in masks)])
        return cls(torch.cat([mask.ids for mask in masks]), widths.cumsum(0))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def widths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def row_of_id(self) -> Tensor:
        """[total width]: the row that each id belongs to."""
        return torch.repeat_interleave(self.widths)

    def check(self, tokens: Tensor) -> None:
        """Refuse a mask that these sampled tokens cannot have been drawn under."""
        if len(tokens) != len(self):
            raise ValueError(f"a sampling mask has {len(self)} rows, but the response has {len(tokens)} tokens")
        rows = self.row_of_id
        found = torch.zeros(len(self), dtype=torch.bool)
        found[rows[self.ids == tokens[rows]]] = True
        if not found.all():
            row = int((~found).nonzero()[0])
            raise ValueError(f"sampled token {int(tokens[row])} at position {row} is outside its support")

    def select(self, rows: Tensor | Sequence[int]) -> SamplingMask:
        """These rows, in this order."""
        if not isinstance(rows, Tensor):
            rows = torch.as_tensor(rows, dtype=None if len(rows) else torch.int64)
        if not _is_index(rows):
            raise ValueError(f"row indices must be one-dimensional integers, not {rows.dtype} {list(rows.shape)}")
        if len(outside := rows[(rows < 0) | (rows >= len(self))]):
            raise ValueError(f"row index {int(outside[0])} is out of range for a sampling mask of {len(self)} rows")
        rows = rows.long()
        widths = self.widths[rows]
        offsets = torch.cat([widths.new_zeros(1), widths.cumsum(0)])
        shift = torch.repeat_interleave(self.offsets[rows] - offsets[:-1], widths)
        return SamplingMask(self.ids[torch.arange(len(shift)) + shift], offsets)

    def dense(self, start: int, stop: int) -> Tensor:
        """[rows, stop - start]: which ids of that window of the vocabulary are in each support."""
        inside = (self.ids >= start) & (self.ids < stop)
        mask = torch.zeros(len(self), stop - start, dtype=torch.bool)
        mask[self.row_of_id[inside], self.ids[inside].long() - start] = True
        return mask
