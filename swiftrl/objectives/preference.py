"""DPO's family of losses. Each maps pairs to one loss a pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Pairs:
    """Tensors are [pairs, 2]: chosen, then rejected."""

    ratios: Tensor
    """A response's summed log-probs, less the reference's."""
    reference: Tensor
    """The reference's summed log-probs."""
    lengths: Tensor
    beta: float
    smoothing: float = 0.0
    f_divergence: str = "reverse_kl"
    f_alpha: float = 0.5
    discopop_tau: float = 0.05
    partners: Tensor | None = None
    """[pairs, 3], from `transport_partners` over the whole update; None where these pairs are all of it."""

    @property
    def rewards(self) -> Tensor:
        return self.beta * self.ratios

    @property
    def scores(self) -> Tensor:
        return divergence_scores(self.ratios, self.f_divergence, self.f_alpha)

    @property
    def z(self) -> Tensor:
        return self.beta * margin(self.scores)


def margin(sides: Tensor) -> Tensor:
    return sides[:, 0] - sides[:, 1]


def divergence_scores(ratios: Tensor, divergence: str, alpha: float) -> Tensor:
    """f'(policy / reference), from Wang et al. 2023, "Beyond Reverse KL"."""
    if divergence == "forward_kl":
        return -torch.expm1(-ratios)
    if divergence == "js_divergence":
        return math.log(2) + logsigmoid(ratios)
    if divergence == "alpha_divergence" and abs(alpha - 1) >= 1e-6:
        return torch.expm1(((alpha - 1) * ratios).clamp(max=80)) / (alpha - 1)
    return ratios


def logistic(z: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(z) - smoothing * logsigmoid(-z)


def robust(pairs: Pairs) -> Tensor:
    flipped = pairs.smoothing
    return (flipped * logsigmoid(-pairs.z) - (1 - flipped) * logsigmoid(pairs.z)) / (1 - 2 * flipped)


def exo_pair(pairs: Pairs) -> Tensor:
    """KL from the model's preference to the smoothed label."""
    win, lose = logsigmoid(pairs.z), logsigmoid(-pairs.z)
    return win.exp() * (win - math.log1p(-pairs.smoothing)) + lose.exp() * (lose - math.log(pairs.smoothing))


def discopop(pairs: Pairs) -> Tensor:
    return torch.lerp(-logsigmoid(pairs.z), torch.exp(-pairs.z), torch.sigmoid(pairs.z / pairs.discopop_tau))


def udpo(pairs: Pairs) -> Tensor:
    odds = pairs.smoothing / (1 - pairs.smoothing)
    flipped = logsigmoid(-pairs.z) + (math.log(odds) if odds else -math.inf)
    return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(pairs.z), flipped)


def transport_partners(ratios: Tensor, reference: Tensor) -> Tensor:
    """What the sorting of the two aot losses sets each pair against.

    The columns are the reference margin of the same rank as its policy margin, the rejected ratio of the same rank as
    its chosen ratio, and the chosen ratio of the same rank as its rejected ratio.
    """

    def same_rank(own: Tensor, other: Tensor) -> Tensor:
        return other.sort().values[own.argsort(stable=True).argsort()]

    chosen, rejected = ratios.detach().unbind(1)
    policy_margins = chosen - rejected + margin(reference)
    columns = same_rank(policy_margins, margin(reference)), same_rank(chosen, rejected), same_rank(rejected, chosen)
    return torch.stack(columns, dim=1)


def _partners(pairs: Pairs) -> Tensor:
    return transport_partners(pairs.ratios, pairs.reference) if pairs.partners is None else pairs.partners


def aot(pairs: Pairs) -> Tensor:
    shift = margin(pairs.reference) - _partners(pairs)[:, 0]
    return logistic(pairs.beta * (margin(pairs.ratios) + shift), pairs.smoothing)


def aot_unpaired(pairs: Pairs) -> Tensor:
    # A sorted term joins two different pairs. The chosen side carries its value; each side carries its own gradient.
    partners = _partners(pairs)
    chosen = logistic(pairs.beta * (pairs.ratios[:, 0] - partners[:, 1]), pairs.smoothing)
    rejected = logistic(pairs.beta * (partners[:, 2] - pairs.ratios[:, 1]), pairs.smoothing)
    return chosen + (rejected - rejected.detach())


SORTED_LOSSES = frozenset({"aot", "aot_unpaired"})
LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda p: logistic(p.z, p.smoothing),
    "hinge": lambda p: torch.relu(1 - p.z),
    "ipo": lambda p: (margin(p.scores / p.lengths) - 0.5 / p.beta) ** 2,
    "sigmoid_norm": lambda p: -logsigmoid(p.beta * margin(p.scores / p.lengths)),
    "nca_pair": lambda p: -logsigmoid(p.rewards[:, 0]) - logsigmoid(-p.rewards).mean(1),
    "bco_pair": lambda p: -logsigmoid(p.rewards[:, 0]) - logsigmoid(-p.rewards[:, 1]),
    "sppo_hard": lambda p: (p.ratios[:, 0] - 0.5 / p.beta) ** 2 + (p.ratios[:, 1] + 0.5 / p.beta) ** 2,
    "apo_zero": lambda p: torch.sigmoid(-p.rewards[:, 0]) + torch.sigmoid(p.rewards[:, 1]),
    "apo_down": lambda p: torch.sigmoid(p.rewards[:, 0]) + torch.sigmoid(-margin(p.rewards)),
    "robust": robust,
    "exo_pair": exo_pair,
    "discopop": discopop,
    "udpo": udpo,
    "aot": aot,
    "aot_unpaired": aot_unpaired,
}
