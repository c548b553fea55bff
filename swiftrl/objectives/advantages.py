"""From rewards to advantages: against the group (GRPO), or against a critic (PPO)."""

import statistics
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

EPSILON = 1e-6


def all_equal(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) < 2


def group_advantages(
    rewards: Sequence[float | None], kind: Literal["group", "mean", "leave_one_out"] = "group"
) -> list[float]:
    """A reward of None gets 0 and stays out of the baseline."""
    if all_equal(rewards):
        return [0.0] * len(rewards)
    known = [float(reward) for reward in rewards if reward is not None]
    mean = statistics.fmean(known)
    scale = {
        "group": 1 / (statistics.stdev(known) + EPSILON),
        "mean": 1.0,
        "leave_one_out": len(known) / (len(known) - 1),
    }[kind]
    return [0.0 if reward is None else (float(reward) - mean) * scale for reward in rewards]


def token_rewards(score: float, log_ratio: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on every token of one response, and the score on its last."""
    rewards = -kl_coef * log_ratio
    rewards[-1] += score
    return rewards


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates for one response. The value after its last token is 0."""
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages = deltas.tolist()
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * lam * advantages[token + 1]
    return torch.tensor(advantages)


def whiten(advantages: Tensor, mean: float, variance: float) -> Tensor:
    return (advantages - mean) / (variance**0.5 + EPSILON)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
