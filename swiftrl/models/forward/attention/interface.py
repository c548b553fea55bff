"""The attention and mask functions that transformers calls, which hand a layer's work to a layout."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from swiftrl.models.forward.attention.mixers import Mixer

IMPLEMENTATION = "swiftrl"
# What layers hand on from the model's forward, with no bearing on the result.
_PASSED_ON = {"position_ids", "use_cache", "return_dict", "output_attentions", "output_hidden_states"}
_PASSED_ON |= {"output_router_logits", "cache_position"}
_OTHER_MASK = (1, 0, 0, 0)


class Unshareable(RuntimeError):
    """The model does something that a layout does not reproduce."""


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None
    """None: one over the root of the head size."""
    window: int | None = None
    """A token sees this many, itself included, counted along its path in the tree."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: a logit that takes its share of each softmax, and has no value."""

    def weights(self, scores: Tensor, hidden: Tensor, sinks_shape: tuple[int, ...]) -> Tensor:
        """The softmax of scaled `scores` over the keys that are not `hidden`. May overwrite `scores`."""
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        scores = scores.masked_fill_(hidden, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(sinks_shape).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


class AttentionLayout(Protocol):
    """Says which tokens each one follows, among those that the model takes as one long row."""

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """All four tensors are [tokens, heads, head size]."""

    def recur(self, layer: Hashable, mixer: Mixer, states: Tensor) -> Tensor:
        """A recurrent layer's output. Both tensors are [tokens, hidden]."""


def no_mask(device: torch.device) -> Tensor:
    """The `attention_mask` of a forward with a layout. Given none, transformers would read the positions for one."""
    return torch.empty(1, 1, 0, device=device)


def _mask(
    attention_mask: Tensor | None = None, mask_function: Callable[..., Tensor] = causal_mask_function, **kwargs: Any
) -> Tensor | None:
    """Under a layout, an empty mask as wide as the window. So each layer has the window that its own mask has."""
    if attention_mask is None or attention_mask.numel():
        return sdpa_mask(attention_mask=attention_mask, mask_function=mask_function, **kwargs)
    window = kwargs.get("local_size") or 0
    if mask_function is not causal_mask_function and (kwargs.get("use_vmap") or not _slides(mask_function, window)):
        # Refused when a layer uses it: some models make masks that none does.
        return attention_mask.new_empty(_OTHER_MASK)
    return attention_mask.new_empty(1, 1, 0, window)


def _slides(mask_function: Callable[..., Tensor], window: int) -> bool:
    first, keys = torch.tensor(0), torch.tensor([0, 1, window, window + 1])
    return window > 0 and mask_function(first, first, keys[2], keys).tolist() == [False, True, True, False]


def options_of(
    module: nn.Module,
    mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> AttentionOptions:
    if unknown := [name for name, value in others.items() if value is not None and name not in _PASSED_ON]:
        raise Unshareable(f"its attention takes {unknown[0]}, an option that swiftrl does not know")
    if mask is None or mask.ndim != 4 or mask.numel():
        raise Unshareable("its attention makes a mask of its own")
    if mask.shape == _OTHER_MASK:
        raise Unshareable("its attention mask is neither causal nor a sliding window")
    if dropout or is_causal is False:
        raise Unshareable("its attention has dropout" if dropout else "its attention is not causal")
    if sliding_window and not mask.shape[3]:
        raise Unshareable(f"{type(module).__name__} names a sliding window that its mask does not have")
    return AttentionOptions(scaling, mask.shape[3] or None, softcap, s_aux)


def _dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """For a plugin that calls the model itself: SDPA would leave out a cap or sinks."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = (query @ key.mT).float() * (options.scale or query.shape[-1] ** -0.5)
    if mask is None:
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool)
        mask = mask.tril() if len(mask) > 1 else mask
    # Padding sees nothing, and must not become NaN.
    weights = options.weights(scores, ~mask & mask.any(-1, keepdim=True), (-1, 1, 1))
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: AttentionLayout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        if attention_mask is not None and not attention_mask.numel():
            raise Unshareable("its layers do not hand their arguments on to attention")
        options = AttentionOptions(kwargs.get("scaling"), None, kwargs.get("softcap"), kwargs.get("s_aux"))
        if options.softcap or options.sinks is not None:
            return _dense(query, key, value, attention_mask, options), None
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    options = options_of(module, attention_mask, **kwargs)
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return layout.attend(module, query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
