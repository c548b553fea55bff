"""The gated MLP of Llama and Qwen, keeping one wide tensor fewer for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


class _Gate(torch.autograd.Function):
    """silu(gate) * up. Autograd would keep silu(gate) too, which is cheap to compute again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gradient,), (gate, up) = gradients, ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), silu(gate).mul_(gradient)


class GatedMlp(nn.Module):
    """Takes over the layers of `mlp`, under the same names."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, states: Tensor) -> Tensor:
        gate, up = self.gate_proj(states), self.up_proj(states)
        return self.down_proj(_Gate.apply(gate, up) if torch.is_grad_enabled() else silu(gate, inplace=True).mul_(up))
