"""The language model as it decodes fastest: LoRA merged into copies of the weights, in the compute dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from swiftrl.models import lora

_TOKENS_THAT_REPAY_A_COPY = 12


def decodes_by_columns(device_type: str, max_new_tokens: int) -> bool:
    """A CPU multiplies a few rows about twice as fast by a weight that is stored column by column."""
    return device_type == "cpu" and max_new_tokens >= _TOKENS_THAT_REPAY_A_COPY


class DecodingLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, by_columns: bool) -> None:
        super().__init__()
        weight = weight.detach().to(dtype)
        self.weight = weight.T.contiguous().T if by_columns else weight
        self.bias = None if bias is None else bias.detach().to(dtype)

    def forward(self, states: Tensor) -> Tensor:
        return linear(states, self.weight, self.bias)


def _replacement(layer: Any, dtype: torch.dtype, by_columns: bool) -> DecodingLinear | None:
    if type(layer) is nn.Linear:
        return DecodingLinear(layer.weight, layer.bias, dtype, by_columns)
    if not lora.is_mergeable(layer) or lora.TRAINED not in layer.lora_A:
        return None
    base = layer.get_base_layer()
    with torch.autocast(base.weight.device.type, enabled=False):
        weight = lora.merge(layer, base.weight, layer.lora_A[lora.TRAINED].weight, layer.lora_B[lora.TRAINED].weight)
    return DecodingLinear(weight.T if layer.fan_in_fan_out else weight, base.bias, dtype, by_columns)


@contextmanager
def merged(decoder: nn.Module, dtype: torch.dtype, by_columns: bool = False) -> Iterator[None]:
    """The layers are put back on the way out. No stored weight is written to."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def swap(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if (replacement := _replacement(child, dtype, by_columns)) is not None:
                swapped.append((parent, name, child))
                setattr(parent, name, replacement)
            elif not hasattr(child, "base_layer"):
                swap(child)

    try:
        swap(decoder)
        yield
    finally:
        for parent, name, child in swapped:
            setattr(parent, name, child)
