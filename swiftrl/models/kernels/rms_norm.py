"""Llama's RMS norm in a kernel or three, for seven, and with only its input kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from swiftrl.distributed.devices import is_gpu


class _RmsNorm(torch.autograd.Function):
    """A CPU has no fused kernel for it, but it has layer norm's backward pass."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = states.norm(dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        gradient, (states, weight, scale) = gradients[0].contiguous(), ctx.saved_tensors
        wanted = (True, ctx.needs_input_grad[1], False)
        to_states, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scale), scale.contiguous(), weight, None, wanted
        )
        # Layer norm takes off the mean, and so the mean of its gradient.
        return to_states.addcmul_((gradient @ weight)[..., None], scale, value=1 / len(weight)), to_weight, None


def normalise(norm: Any, states: Tensor) -> Tensor:
    """The result has the dtype that Llama's has."""
    dtype = torch.promote_types(states.dtype, norm.weight.dtype)
    states, weight = states.to(dtype), norm.weight.to(dtype)
    if is_gpu(states.device) or dtype != torch.float32:
        # Autocast would widen the result. The kernel computes in float32 anyway.
        with torch.autocast(states.device.type, enabled=False):
            return rms_norm(states, weight.shape, weight, norm.variance_epsilon)
    return _RmsNorm.apply(states, weight, norm.variance_epsilon)
