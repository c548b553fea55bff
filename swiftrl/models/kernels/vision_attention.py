"""A Qwen vision tower's attention in one FlashAttention call a layer, or else one SDPA call a run of equal windows.

Under SDPA transformers makes a call for each window, about 80 for a large image, and waits for the GPU in every layer.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface

from swiftrl.distributed.devices import may_have_flash_attention
from swiftrl.models.kernels.probe import matches_reference

# transformers hands over the windows' bounds only to an implementation with "flash" in its name.
FLASH, BATCHED = "swiftrl_flash_windows", "swiftrl_flash_windows_by_sdpa"

_runs = WeakTensorKeyDictionary()
"""By their bounds, which all layers share, the size and the number of each run of equal windows."""


def attend_within(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, most: int, scale: float | None) -> Tensor:
    """[patches, heads, head size]. A patch attends to all that lie between the same two `bounds`, `most` at most."""
    from torch.nn.attention import varlen

    q, k, v = (part.to(value.dtype).contiguous() for part in (query, key, value))
    # A reach that hides nothing keeps torch from choosing cuDNN, which builds a plan for each new image size.
    output: Any = varlen.varlen_attn(q, k, v, bounds, bounds, most, most, scale=scale, window_size=(most, most))
    return output


def attend_batched(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, _: int, scale: float | None) -> Tensor:
    """As `attend_within`, on any device."""
    if bounds not in _runs:
        _runs[bounds] = [(size, len(list(run))) for size, run in groupby(bounds.diff().tolist())]
    runs, outputs = _runs[bounds], []
    pieces = (states.to(value.dtype).split([size * count for size, count in runs]) for states in (query, key, value))
    for (size, count), *states in zip(runs, *pieces, strict=True):
        q, k, v = (part.unflatten(0, (count, size)).transpose(1, 2) for part in states)
        output = scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attention(
    attend: Callable[..., Tensor], _: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    bounds, most = kwargs["cu_seq_lens_q"], int(kwargs["max_length_q"])
    return attend(query, key, value, bounds, most, kwargs.get("scaling"))[None], None


AttentionInterface.register(FLASH, partial(_attention, attend_within))
AttentionInterface.register(BATCHED, partial(_attention, attend_batched))


@cache
def window_kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether this device has the kernel, and its output and gradients are SDPA's."""
    window = torch.arange(3).repeat_interleave(torch.tensor([64, 200, 4])).to(device)
    bounds = torch.tensor([0, 64, 264, 268], dtype=torch.int32, device=device)

    def plain(*states: Tensor) -> Tensor:
        query, key, value = (part.transpose(0, 1) for part in states)
        return scaled_dot_product_attention(query, key, value, window[:, None] == window).transpose(0, 1)

    kernel = partial(attend_within, bounds=bounds, most=200, scale=None)
    return matches_reference("The vision tower", kernel, plain, 3 * [(len(window), 2, head_size)], device, dtype)


def join_windows(vision_config: Any, head_size: int, device: torch.device, dtype: torch.dtype) -> None:
    """Switch the tower that has this config over."""
    # The kernel is tried only with a key head for each query head.
    heads = getattr(vision_config, "num_heads", None)
    plain = getattr(vision_config, "num_key_value_heads", heads) == heads
    flash = plain and may_have_flash_attention(device, dtype) and window_kernel_agrees(device, dtype, head_size)
    # set_attn_implementation would look for the flash-attn package, because of the name.
    vision_config._attn_implementation = FLASH if flash else BATCHED
