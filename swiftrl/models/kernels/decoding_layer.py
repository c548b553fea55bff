"""A decoding step through a Llama-like layer on a CPU, with a column a token and as few operations as can be.

Each weight that streams by pushes the interpreter out of the cache, so small operations take half of a plain step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from swiftrl.models.forward.attention.interface import AttentionLayout, options_of
from swiftrl.models.kernels.gated_mlp import GatedMlp

FEW_ROWS = 64
"""Up to this many, a CPU's library is about twice as fast with the weight as the left factor."""
_FAMILIES = ("llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_vl")
_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}


def of_columns(layer: Any, columns: Tensor) -> Tensor:
    """A linear layer of [features, tokens]."""
    return layer.weight.mm(columns) if layer.bias is None else layer.bias[:, None].addmm(layer.weight, columns)


def projections(layer: Any) -> list[nn.Module]:
    """Those of a layer that `DecodingLayer` reproduces; none for any other module."""
    if type(layer).__module__ not in _MODULES or not hasattr(layer, "self_attn") or type(layer.mlp) is not GatedMlp:
        return []
    return [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"] + list(layer.mlp.children())


class DecodingLayer:
    """In the place of the layer's `forward`, in float32 and without gradient."""

    def __init__(self, layer: Any) -> None:
        self.own, self.attention, self.projections = layer.forward, layer.self_attn, projections(layer)
        self.head_norms = [getattr(self.attention, name, None) for name in ("q_norm", "k_norm")]
        norms = layer.input_layernorm, layer.post_attention_layernorm
        self.norms = [(norm.weight.detach()[:, None], torch.tensor(norm.variance_epsilon)) for norm in norms]
        self.mean = torch.full((1, width := len(norms[0].weight)), 1 / width)
        self.signs = torch.tensor([-1.0, 1.0]).repeat_interleave(self.attention.head_dim // 2)

    def __call__(self, states: Tensor, **kwargs: Any) -> Tensor:
        rows, rotation = states.shape[1], kwargs["position_embeddings"]
        # Earlier releases of transformers hand Qwen's three axes of position over apart.
        if rows > FEW_ROWS or rotation[0].shape != (1, rows, len(self.signs)):
            return self.own(states, **kwargs)
        *_, output, gate, up, down = self.projections
        with torch.inference_mode():
            columns = states[0].t().contiguous()
            attended = self._attend(self._norm(columns, 0), rotation, kwargs["layout"], kwargs["attention_mask"])
            columns = of_columns(output, attended.reshape(rows, -1).t()).add_(columns)
            normed = self._norm(columns, 1)
            wide = silu(of_columns(gate, normed), inplace=True).mul_(of_columns(up, normed))
        return of_columns(down, wide).add_(columns).t()[None]

    def _norm(self, columns: Tensor, index: int) -> Tensor:
        weight, epsilon = self.norms[index]
        return (columns * epsilon.addmm(self.mean, columns * columns).rsqrt_()).mul_(weight)

    def _attend(self, columns: Tensor, rotation: Sequence[Tensor], layout: AttentionLayout, mask: Tensor) -> Tensor:
        rows, size, (query_norm, key_norm) = columns.shape[1], len(self.signs), self.head_norms
        query, key, value = (of_columns(layer, columns).t().view(rows, -1, size) for layer in self.projections[:3])
        both = torch.cat([query_norm(query), key_norm(key)] if query_norm and key_norm else [query, key], dim=1)
        cos, sin = (part.view(rows, 1, size) for part in rotation)
        both = (both * cos).addcmul_(both.roll(size // 2, -1), sin * self.signs)
        query, key = both.split_with_sizes([query.shape[1], key.shape[1]], dim=1)
        options = options_of(self.attention, mask, self.attention.scaling)
        return layout.attend(self.attention, query, key, value.contiguous(), options)
