"""How much memory a token costs, from a model's shape."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from swiftrl.models.encoder_decoders import Stack, stack_config
from swiftrl.models.split.exchange import share_heads


@dataclass(frozen=True)
class ModelShape:
    """The widths are those of the mean layer."""

    layers: int
    hidden: int
    vocabulary: int
    intermediate: float = 0
    """Of a mixture, the experts that a token goes through."""
    query_width: float = 0
    key_width: float = 0
    """The keys that a layer makes itself, and does not take from an earlier one."""
    cached_width: float = 0
    """The keys that it attends to: the sampler holds a set for each layer."""
    other_width: float = 0
    """What else a token keeps for the backward pass, in the compute dtype."""
    float_width: float = 0
    """The same, in float32."""
    state: float = 0
    """What a recurrent layer carries along a row, in place of keys and values."""
    unfused_heads: int = 0
    """The attention heads whose scores exist whole."""
    heads: tuple[int, int] = (1, 1)
    """Of queries and of keys, in the layer with the fewest keys."""

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        """From the config of a language model, or of a vision tower."""
        each = layer_widths(config)
        layers = len(each)
        means: dict[str, Any] = {name: sum(layer[name] for layer in each) / layers for name in set().union(*each)}
        heads = min(map(_heads, layer_configs(config)), key=lambda counts: counts[1])
        return cls(layers, _hidden(config), getattr(config, "vocab_size", 0), heads=heads, **means)

    @classmethod
    def of_encoder_decoder(cls, config: Any) -> "ModelShape":
        """A token is in one stack, so the larger stands for both."""
        shapes = []
        for stack in get_args(Stack):
            own = stack_config(config, stack)
            stated = (getattr(own, name, None) for name in (f"{stack}_layers", f"num_{stack}_layers"))
            wide = getattr(own, f"{stack}_ffn_dim", None) or getattr(own, "d_ff", None)
            shape = cls.of(own)
            layers, wide = next(filter(None, stated), shape.layers), wide or shape.intermediate
            # A bias by position, as T5 has, or a cap on the scores keeps attention from being fused.
            whole = any(getattr(own, key, None) for key in ("relative_attention_num_buckets", "attn_logit_softcapping"))
            heads = whole * own.num_attention_heads
            shapes.append(replace(shape, layers=layers, intermediate=wide, unfused_heads=heads))
        return max(shapes, key=lambda shape: shape.activation_bytes(torch.float32, False))

    def with_fused_norms(self) -> "ModelShape":
        """A layer's two then keep their inputs, and not their results as well."""
        return replace(self, other_width=self.other_width - 2 * self.hidden)

    def divided(self, attention: int, mlp: int) -> "ModelShape":
        """For a member of a tensor group, which has one part in so many. All hold the hidden states."""
        queries, keys = (max(1, count // attention) for count in self.heads)
        widths = self.query_width / attention, self.key_width / attention, self.intermediate / mlp
        return replace(self, query_width=widths[0], key_width=widths[1], intermediate=widths[2], heads=(queries, keys))

    def exchanged(self, context: int) -> "ModelShape":
        """For the tokens of a context group's member. Heads that do not divide are repeated."""
        if context == 1:
            return self
        shares = zip(share_heads(*self.heads, context), self.heads, strict=True)
        queries, keys = (len(dealt) / count for dealt, count in shares)
        return replace(self, query_width=queries * self.query_width, key_width=keys * self.key_width)

    def layer_bytes(self, dtype: torch.dtype) -> int:
        """What a token makes in one layer that the backward pass needs."""
        # Two norms keep a float32 input each; attention its queries, copied keys and values, and outputs; the gated
        # MLP up to four wide tensors.
        narrow = 3 * self.hidden + 3 * self.query_width + 6 * self.key_width + 4 * self.intermediate + self.other_width
        return round(4 * (2 * self.hidden + self.float_width) + dtype.itemsize * narrow)

    def activation_bytes(self, dtype: torch.dtype, checkpointing: bool, row: int = 0) -> int:
        """What a token keeps from the forward for the backward pass, in a row of that many."""
        layer = self.layer_bytes(dtype) + 4 * self.unfused_heads * row
        return self.layers * 4 * self.hidden + 2 * layer if checkpointing else (self.layers + 1) * layer

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """A token's keys, which the sampler keeps in float32, and values."""
        return round(self.layers * self.cached_width * (4 + dtype.itemsize))

    def state_bytes(self) -> int:
        """A row's recurrent states, whatever its length."""
        return round(4 * self.layers * self.state)


def layer_widths(config: Any) -> list[Counter[str]]:
    """For each layer, the widths that `ModelShape` has the means of."""
    return [_layer(own, index) for index, own in enumerate(layer_configs(config))]


def patches_per_token(config: Any) -> int:
    """How many of the vision tower's tokens make one of a prompt's image tokens."""
    vision = config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return (vision.image_size // vision.patch_size) ** 2 // tokens
    side = _stated(config, "scale_factor") or _stated(vision, "spatial_merge_size", "pooling_kernel_size")
    return (side or round(1 / (_stated(config, "downsample_ratio") or 1))) ** 2


def experts_per_token(config: Any) -> int:
    """0 unless the language model is a mixture."""
    return _stated(config, "num_experts_per_tok", "top_k_experts") * getattr(config, "enable_moe_block", True)


def layer_configs(config: Any) -> list[Any]:
    layers = getattr(config, "num_hidden_layers", None) or config.depth
    varied = getattr(config, "is_heterogeneous", False)
    return [config.per_layer_config[index] if varied else config for index in range(layers)]


def _stated(config: Any, *names: str) -> Any:
    """The first of these sizes that the config has, or 0."""
    return next((size for name in names if isinstance(size := getattr(config, name, 0), int | float) and size), 0)


def _hidden(config: Any) -> int:
    return _stated(config, "embed_dim", "hidden_size")


def _heads(config: Any) -> tuple[int, int]:
    heads = _stated(config, "num_attention_heads", "num_heads") or 1
    return heads, _stated(config, "num_key_value_heads") or heads


def _layer(config: Any, index: int) -> Counter[str]:
    kinds = getattr(config, "layer_types", None) or ()
    kind, hidden = kinds[index] if index < len(kinds) else None, _hidden(config)
    borrows = index >= (_stated(config, "num_hidden_layers") or index + 1) - _stated(config, "num_kv_shared_layers")
    if kind == "linear_attention" and hasattr(config, "linear_num_value_heads"):
        layer = _delta_rule(config)
    elif kind == "conv":
        layer = Counter(other_width=6 * hidden, state=hidden * _stated(config, "conv_L_cache"))
    else:
        heads, key_heads = _heads(config)
        head_size = _stated(config, "head_dim") or hidden // heads
        keys = key_heads * head_size
        layer = Counter(query_width=heads * head_size, key_width=0 if borrows else keys, cached_width=keys)
        # Beside a delta rule, attention has a gate.
        layer["other_width"] = 4 * heads * head_size * hasattr(config, "linear_num_value_heads")
    if own_input := _stated(config, "hidden_size_per_layer_input"):
        layer += Counter(other_width=hidden + 4 * own_input, float_width=2 * (hidden + own_input))
    if config.model_type.startswith("gemma"):
        # Four norms, which keep their float32 result as well as their input.
        layer += Counter(float_width=6 * hidden + 2 * layer["query_width"])
    return layer + _mlp(config, index, 2 if borrows and getattr(config, "use_double_wide_mlp", False) else 1)


def _delta_rule(config: Any) -> Counter[str]:
    """As torch computes it, in float32 and chunks of 64 tokens. A fused kernel keeps less."""
    heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    convolved = 2 * config.linear_num_key_heads * key + heads * value
    return Counter(
        other_width=2 * convolved + 3 * heads * value,
        float_width=heads * (11 * key + 7 * value + 5 * 64 + key * value // 64),
        state=heads * key * value + convolved * config.linear_conv_kernel_dim,
    )


def _mlp(config: Any, index: int, factor: int) -> Counter[str]:
    hidden, chosen = _hidden(config), experts_per_token(config)
    dense = factor * (_stated(config, "intermediate_size") or 4 * hidden)
    plain = index < _stated(config, "first_k_dense_replace", "num_dense_layers")
    if not chosen or plain or index in (getattr(config, "mlp_only_layers", None) or ()):
        return Counter(intermediate=dense)
    expert = _stated(config, "moe_intermediate_size") or dense
    shared = _stated(config, "shared_expert_intermediate_size") or _stated(config, "n_shared_experts") * expert
    shared += dense * getattr(config, "enable_moe_block", False)
    # Each expert gets a copy of the token and gives one back. gpt-oss's also keeps what it clamps.
    copies = 2 * hidden + 3 * expert * hasattr(config, "swiglu_limit")
    return Counter(intermediate=chosen * expert + shared, other_width=chosen * copies)
