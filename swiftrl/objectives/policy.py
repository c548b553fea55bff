"""The per-token terms of the policy-gradient losses, and the weights that add them up."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from swiftrl.objectives import segments

K3_MAX = 10.0


def k3(logprobs: Tensor, other: Tensor) -> Tensor:
    """Schulman's estimate of KL(policy || other), from tokens that the policy drew."""
    difference = (other - logprobs).clamp(-20, 20)
    return (torch.expm1(difference) - difference).clamp(0, K3_MAX)


def perception_kl(logprobs: Tensor, masked_logprobs: Tensor, kl_max: float) -> Tensor:
    """Per-token KL between the policy on the real image and on the masked one."""
    return k3(logprobs, masked_logprobs).clamp(max=kl_max)


def token_ratio(logprobs: Tensor, old: Tensor) -> Tensor:
    return torch.exp(logprobs - old)


def sequence_ratio(logprobs: Tensor, old: Tensor, lengths: Sequence[int]) -> Tensor:
    """GSPO: every token gets the geometric mean of its response's ratios."""
    return segments.spread(segments.means(logprobs - old, lengths).exp(), lengths)


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None = None) -> Tensor:
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    if dual_clip is None:
        return loss
    return torch.where(advantages < 0, torch.minimum(loss, -dual_clip * advantages), loss)


def is_clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return ((ratio < 1 - low) & (advantages < 0)) | ((ratio > 1 + high) & (advantages > 0))


def cispo_loss(ratio: Tensor, advantages: Tensor, logprobs: Tensor, high: float) -> Tensor:
    return -ratio.detach().clamp(max=1 + high) * advantages * logprobs


def sampler_difference(old: Tensor, sampler_logprobs: Tensor, kept_mass: float = 1.0) -> Tensor:
    """`old` less the sampler's log-prob, but for what truncation explains.

    A sampler that renormalises over at least `kept_mass` of the distribution reports up to -ln(kept_mass) more.
    """
    difference = old - sampler_logprobs
    return difference - difference.clamp(math.log(kept_mass) if kept_mass else -math.inf, 0)


def token_weights(
    aggregation: Literal["token", "sequence", "constant"],
    lengths: Sequence[int],
    total_tokens: float,
    total_responses: float,
    max_new_tokens: int,
) -> Tensor:
    """[tokens]: what each token's loss is multiplied by. The totals are the whole update's, on all ranks."""
    divisors = {
        "token": [total_tokens] * len(lengths),
        "sequence": [length * total_responses for length in lengths],
        "constant": [max_new_tokens * total_responses] * len(lengths),
    }[aggregation]
    return segments.spread(torch.tensor([1 / max(divisor, 1) for divisor in divisors]), lengths)
