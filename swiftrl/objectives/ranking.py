"""A reward model's loss over ranked responses, and its calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def ranked_pairs(labels: Sequence[Sequence[float]]) -> Tensor:
    """[pairs, 2]: the better and the worse of every two responses of a row that do not tie, as flat indices."""
    pairs, start = [], 0
    for row in labels:
        pairs += [
            (start + i, start + j) for i, better in enumerate(row) for j, worse in enumerate(row) if better > worse
        ]
        start += len(row)
    return torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2)


def pair_margins(scores: Tensor, labels: Sequence[Sequence[float]]) -> Tensor:
    """[pairs]: the model's score for the better response, less that for the worse."""
    better, worse = ranked_pairs(labels).to(scores.device, non_blocking=True).unbind(1)
    return scores[better] - scores[worse]


def first_two_margins(scores: Tensor, labels: Sequence[float]) -> Tensor:
    return pair_margins(scores[:2], [labels[:2]])


def ranking_loss(margins: Tensor) -> Tensor:
    return -logsigmoid(margins)


def best_responses(labels: Sequence[float], threshold: float, scale: bool) -> list[bool]:
    """Which of a row's responses the language-model term trains on."""
    low, span = (min(labels), max(labels) - min(labels)) if scale else (0.0, 1.0)
    return [span > 0 and (label - low) / span > threshold for label in labels]


@dataclass(frozen=True)
class Calibration:
    """Tensors are [non-empty bins]."""

    probability: Tensor
    label: Tensor
    count: Tensor

    @property
    def errors(self) -> dict[str, float]:
        gaps = (self.probability - self.label).abs()
        expected = (gaps * self.count).sum() / self.count.sum()
        return {"ece": float(expected), "ace": float(gaps.mean()), "mce": float(gaps.max())}


def calibration(margins: Tensor, bins: int, strategy: Literal["uniform", "quantile"] = "uniform") -> Calibration:
    """Takes every pair in both orders. A probability on an inner edge falls in the lower bin."""
    probabilities = torch.sigmoid(torch.cat([margins, -margins]).double())
    labels = (torch.arange(len(probabilities)) < len(margins)).double()
    edges = torch.arange(1, bins, dtype=torch.float64) / bins
    if strategy == "quantile" and bins > 1:
        edges = probabilities.quantile(edges)
    index = torch.bucketize(probabilities, edges)
    count = index.bincount()
    filled = count > 0
    mean_probability, mean_label = ((index.bincount(values) / count)[filled] for values in (probabilities, labels))
    return Calibration(mean_probability, mean_label, count[filled])
