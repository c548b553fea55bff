"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so that all logits never exist at once.

Where a tensor group shares the vocabulary, each member scores its window as if that were all, and `_joined` then weighs
the windows by their shares of the probability. So no process holds a whole row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from swiftrl.distributed.axis import Axis
from swiftrl.distributed.devices import sizes_for
from swiftrl.distributed.tensor.window import Window, stacked
from swiftrl.groups.sampling_mask import SamplingMask

# Finite, because -inf would make the entropy NaN.
BANNED_LOGIT = -1e9

Divergence = Callable[[Tensor, Tensor], Tensor]
"""From the policy's and a teacher's [tokens, vocabulary] log-probs to [tokens], by a sum over the vocabulary."""


@dataclass(frozen=True)
class Distribution:
    """What turns the output layer's product into the distribution that is sampled from and scored under."""

    temperature: float = 1.0
    banned: tuple[int, ...] = ()
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, product: Tensor) -> Tensor:
        """The model's own logits, in float32. May overwrite `product`."""
        logits = product.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def logprobs(self, logits: Tensor) -> Tensor:
        """May overwrite `logits`."""
        if self.temperature != 1:
            logits.div_(self.temperature)
        for token in self.banned:
            logits[:, token] = BANNED_LOGIT
        return logits.log_softmax(-1)

    def within(self, window: Window) -> "Distribution":
        return replace(self, banned=tuple(i - window.start for i in self.banned if window.start <= i < window.stop))


@dataclass(frozen=True)
class Target:
    """What the tokens' distributions are compared with."""

    logprobs: Callable[[slice], Tensor]
    """Collective. [some tokens, window]"""
    divergence: Divergence

    def slopes(self, own: Tensor, rows: slice) -> Tensor:
        """Collective. The divergence's derivative by each of the policy's log-probs."""
        theirs = self.logprobs(rows)
        with torch.enable_grad():
            return torch.autograd.grad(self.divergence(own.requires_grad_(), theirs).sum(), own)[0]


def over_all_windows(logprobs: Tensor, logits: Tensor, axis: Axis) -> Tensor:
    """Collective. A window's log-softmax of its `logits`, normalised over the whole vocabulary."""
    if axis.size == 1:
        return logprobs
    return logprobs + stacked(logits.amax(-1) - logprobs.amax(-1), axis).log_softmax(0)[axis.rank, :, None]


class TokenScores(NamedTuple):
    """Each is [tokens]. The log-probs and the divergence carry gradient, and so does the entropy if asked to."""

    logprobs: Tensor
    support_logprobs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    likeliest: Tensor
    """1 where the target has the highest logit. Empty unless asked for."""
    divergence: Tensor
    """Empty without a `Target`."""


class _Support(NamedTuple):
    rows: Tensor
    ids: Tensor

    @classmethod
    def within(cls, window: Window, mask: SamplingMask, device: torch.device) -> "_Support":
        """A row may have no id there."""
        held = window.holds(mask.ids)
        index = mask.row_of_id[held], mask.ids[held] - window.start
        return cls(*(part.long().to(device, non_blocking=True) for part in index))

    def log_mass(self, logprobs: Tensor) -> Tensor:
        values = logprobs[self.rows, self.ids]
        peak = values.new_full((len(logprobs),), -torch.inf).scatter_reduce(0, self.rows, values, "amax")
        shifted = (values - peak[self.rows]).exp().double()
        return peak + shifted.new_zeros(len(logprobs)).index_add(0, self.rows, shifted).log().float()


def _joined(own: list[Tensor], peak: Tensor, log_total: Tensor, window: Window) -> tuple[list[Tensor], Tensor]:
    """Collective. The five scores over all windows, from each one's own; and the log of this one's share."""
    every = stacked(torch.stack([*own, peak, log_total]), window.axis)
    logprobs, log_mass, entropy, mean_logits, likeliest, peaks, log_totals = every.unbind(1)
    log_shares = log_totals.log_softmax(0)
    return [
        (logprobs + log_shares).amax(0),
        (log_mass + log_shares).logsumexp(0),
        (log_shares.exp() * (entropy - log_shares)).sum(0),
        mean_logits.sum(0),
        likeliest.gather(0, peaks.argmax(0, keepdim=True))[0],
    ], log_shares[window.axis.rank]


class _ChunkedScores(torch.autograd.Function):
    """The backward pass computes each chunk's logits again, but for the last chunk, whose softmax is kept.

    Where only the plain log-probs and only the states take a gradient, as under LoRA, a token's is a multiple of one
    vector. The forward then makes that, and no logits are computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunks: list[tuple[slice, _Support | None]],
        distribution: Distribution,
        window: Window,
        with_gradient: bool,
        with_likeliest: bool,
        entropy_gradient: bool,
        target: Target | None,
    ) -> tuple[Tensor, ...]:
        logprobs, log_mass, entropy, mean_logits, likeliest, peak, log_total, log_share = (
            states.new_zeros(len(states), dtype=torch.float32) for _ in range(8)
        )
        is_split, held, targets = window.axis.size > 1, window.holds(targets), window.local(targets)
        cast = [None if tensor is None else tensor.to(states.dtype) for tensor in (weight, bias)]
        divergence = logprobs.new_zeros(0 if target is None else len(states))
        plain = not (is_split or entropy_gradient or target or distribution.softcap or any(ctx.needs_input_grad[1:3]))
        plain = plain and with_gradient and len(chunks) > 1 and chunks[0][1] is None
        ctx.kept, ctx.has_directions = None, plain
        directions = torch.empty_like(states) if plain else None
        for rows, support in chunks:
            logits = distribution.logits(linear(states[rows], *cast))  # type: ignore[arg-type]
            mean_logits[rows] = logits.mean(-1)
            every = distribution.logprobs(logits)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            if with_likeliest:
                likeliest[rows] = (every.argmax(-1) == targets[rows]).float()
            if support is not None:
                log_mass[rows] = support.log_mass(every)
            if is_split:
                peak[rows] = logits.amax(-1)
                log_total[rows] = peak[rows] - every.amax(-1)
            if target is not None:
                divergence[rows] = target.divergence(
                    over_all_windows(every, logits, window.axis), target.logprobs(rows)
                )
            probabilities = torch.exp(every, out=logits)
            if directions is None:
                ctx.kept = every if with_gradient else None
                entropy[rows] = -probabilities.mul_(every).sum(-1)
            else:
                entropy[rows] = -every.mul_(probabilities).sum(-1)
                probabilities.scatter_add_(1, targets[rows, None], probabilities.new_full((len(every), 1), -1))
                directions[rows] = probabilities.to(states.dtype) @ cast[0]  # type: ignore[operator]
        if is_split and chunks:
            own = [logprobs.where(held, -torch.inf), log_mass, entropy, mean_logits * window.width / window.total]
            joined, log_share = _joined([*own, likeliest * held], peak, log_total, window)
            logprobs, support_mass, entropy, mean_logits, likeliest = joined
            log_mass = log_mass if chunks[0][1] is None else support_mass
            divergence = divergence if target is None else window.axis.sum(divergence)
        likeliest = likeliest if with_likeliest else likeliest.new_zeros(0)
        saved = (states, weight, bias, targets, held, log_mass - log_share, log_share)
        ctx.save_for_backward(*saved if directions is None else [directions])
        ctx.chunks, ctx.distribution, ctx.axis, ctx.target = chunks, distribution, window.axis, target
        ctx.entropy = entropy.clone() if entropy_gradient else None
        ctx.mark_non_differentiable(
            mean_logits, likeliest, *[entropy] * (not entropy_gradient), *[divergence] * (target is None)
        )
        return logprobs, logprobs - log_mass, entropy, mean_logits, likeliest, divergence

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        distribution, saved = ctx.distribution, ctx.saved_tensors
        factor = distribution.scale / distribution.temperature
        if ctx.has_directions:
            return (saved[0] * ((gradients[0] + gradients[1]) * -factor)[:, None]).to(saved[0].dtype), *[None] * 10
        states, weight, bias, targets, held, log_mass, log_share = saved
        given = torch.stack([*gradients[:3], gradients[0] if ctx.target is None else gradients[5]])
        whole, within, to_entropy, to_divergence = ctx.axis.sum(given) if ctx.chunks else given
        cast_weight, cast_bias = (None if tensor is None else tensor.to(states.dtype) for tensor in (weight, bias))
        assert cast_weight is not None
        to_states = torch.empty_like(states)
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows, support in reversed(ctx.chunks):
            every, ctx.kept, slope = ctx.kept, None, None
            if every is None or distribution.softcap:
                logits = distribution.logits(linear(states[rows], cast_weight, cast_bias))
                slope = 1 - (logits / distribution.softcap) ** 2 if distribution.softcap else None
                every = distribution.logprobs(logits)

            # d log p(target) / d logits = one-hot - p, with p renormalised over the support for the second output.
            both = (whole[rows] + within[rows]) * factor
            of_p = (both if support is None else whole[rows] * factor)[:, None]
            if support is not None:
                inside = (every[support] - log_mass[rows][support.rows]).exp() * (within[rows] * factor)[support.rows]
            if ctx.target is not None:  # d divergence / d logits = slopes - p x their sum
                slopes = ctx.target.slopes(every + log_share[rows, None], rows) * (to_divergence[rows, None] * factor)
                of_p = of_p + ctx.axis.sum(slopes.sum(-1, keepdim=True))
            if ctx.entropy is not None:  # d entropy / d logits = -p (log p + entropy)
                centred = every + (log_share[rows] + ctx.entropy[rows])[:, None]
                of_p = centred.mul_(to_entropy[rows, None] * factor).add_(of_p)
            to_logits = every.exp_().mul_(of_p * -log_share[rows, None].exp())
            if support is not None:
                to_logits[support] -= inside
            if ctx.target is not None:
                to_logits += slopes
            to_logits.scatter_add_(1, targets[rows, None], (both * held[rows])[:, None])
            if slope is not None:
                to_logits.mul_(slope)

            if to_bias is not None:
                to_bias += to_logits.sum(0)
            to_logits = to_logits.to(states.dtype)
            to_states[rows] = to_logits @ cast_weight
            if to_weight is not None and states.dtype == torch.float32:
                to_weight.addmm_(to_logits.T, states[rows])
            elif to_weight is not None:
                to_weight += to_logits.T @ states[rows]
        return to_states, to_weight, to_bias, *[None] * 8


def added_bias(model: Any) -> Tensor | float:
    """What BART's kin add after their output layer. It is not trained."""
    return model.final_logits_bias[0] if hasattr(model, "final_logits_bias") else 0.0


class OutputLayer(nn.Module):
    """Holds the model's own output weights, tied, so that sharding gathers them around this forward."""

    def __init__(self, weight: nn.Parameter, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.window = Window(len(weight))
        """The ids that `weight` has rows for during a call."""

    @classmethod
    def of(cls, model: Any) -> "OutputLayer":
        layer, added = model.get_output_embeddings(), added_bias(model)
        return cls(
            layer.weight, nn.Buffer(added.clone(), persistent=False) if isinstance(added, Tensor) else layer.bias
        )

    def forward(
        self,
        states: Tensor,
        targets: Tensor,
        distribution: Distribution,
        support: SamplingMask | None = None,
        likeliest: bool = False,
        entropy_gradient: bool = False,
        target: Target | None = None,
    ) -> TokenScores:
        """`states` are [tokens, hidden] in the dtype to multiply in; `targets` and `support` are in host memory."""
        device, window = states.device, self.window
        # These terms hold more tensors of a chunk's size at once.
        parts = 4 if target is not None else 2 if entropy_gradient else 1
        size = max(1, sizes_for(device).logits_chunk // (parts * window.width))
        chunks: list[tuple[slice, _Support | None]] = []
        for start in range(0, len(states), size):
            rows = slice(start, min(start + size, len(states)))
            part = None if support is None else support.select(torch.arange(rows.start, rows.stop))
            chunks.append((rows, None if part is None else _Support.within(window, part, device)))
        inputs = (states, self.weight, self.bias, targets.to(device, non_blocking=True), chunks)
        options = (distribution.within(window), window, torch.is_grad_enabled(), likeliest, entropy_gradient, target)
        return TokenScores(*_ChunkedScores.apply(*inputs, *options))
