"""The language model as it decodes fastest: LoRA merged into copies of the weights, in the compute dtype.

Weights in 4 bits stay so, with their adapter beside them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from swiftrl.distributed.devices import is_gpu
from swiftrl.distributed.half_linear import HalfLinear
from swiftrl.models.kernels.decoding_layer import FEW_ROWS, DecodingLayer, of_columns, projections
from swiftrl.models.load import lora
from swiftrl.models.load.compat import import_bitsandbytes
from swiftrl.models.load.nf4 import BLOCK, Nf4Linear


class DecodingLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        if is_gpu(states.device) or len(rows) > FEW_ROWS:
            return linear(states, self.weight, self.bias)
        return of_columns(self, rows.T.contiguous()).T.contiguous().unflatten(0, states.shape[:-1])


class DecodingNf4(nn.Module):
    """On a GPU, bitsandbytes multiplies a few rows by the packed weight, without unpacking it."""

    def __init__(self, layer: Nf4Linear) -> None:
        super().__init__()
        self.layer, self.state = layer, layer.state(layer.out_features, layer.in_features)
        self.bias = None if layer.bias is None else layer.bias.detach().to(layer.dtype)

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    def forward(self, states: Tensor) -> Tensor:
        layer = self.layer
        return import_bitsandbytes().matmul_4bit(states.to(layer.dtype), layer.packed, self.state, bias=self.bias)


def _adapts_nf4(layer: Any) -> bool:
    return lora.is_mergeable(layer) and isinstance(layer.base_layer, Nf4Linear)


def _replacement(layer: Any, dtype: torch.dtype) -> nn.Module | None:
    if isinstance(layer, Nf4Linear):
        return None if layer.in_features % BLOCK else DecodingNf4(layer)
    if type(layer) in (nn.Linear, HalfLinear):
        return DecodingLinear(layer.weight, layer.bias, dtype)
    if not lora.is_mergeable(layer) or lora.TRAINED not in layer.lora_A or _adapts_nf4(layer):
        return None
    base = layer.get_base_layer()
    with torch.autocast(base.weight.device.type, enabled=False):
        weight = lora.merge(layer, base.weight, layer.lora_A[lora.TRAINED].weight, layer.lora_B[lora.TRAINED].weight)
    return DecodingLinear(weight.T if layer.fan_in_fan_out else weight, base.bias, dtype)


def _takes_columns(layer: nn.Module) -> bool:
    def plain(part: nn.Module) -> bool:
        return isinstance(part, DecodingLinear) and part.weight.is_cpu and part.weight.dtype == torch.float32

    return bool(parts := projections(layer)) and all(map(plain, parts)) and "forward" not in vars(layer)


@contextmanager
def merged_decoder(decoder: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """The layers are put back on the way out. No stored weight is written to."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []
    fused: list[nn.Module] = []

    def swap(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if (replacement := _replacement(child, dtype)) is not None:
                swapped.append((parent, name, child))
                setattr(parent, name, replacement)
            elif not hasattr(child, "base_layer") or _adapts_nf4(child):
                swap(child)

    try:
        swap(decoder)
        fused += filter(_takes_columns, decoder.modules())
        for layer in fused:
            layer.forward = DecodingLayer(layer)
        yield
    finally:
        for layer in fused:
            vars(layer).pop("forward", None)
        for parent, name, child in swapped:
            setattr(parent, name, child)
