"""The floating-point operations that an update needs, from the weights' shapes and the groups' lengths.

Only matrix products count. Nothing here depends on how the work is cut, padded, recomputed or sharded.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from swiftrl.groups import Group, Prompt
from swiftrl.models.backbone import Backbone, Request, RootModule, text_positions
from swiftrl.models.families import image_token
from swiftrl.models.forward.token_tree import TokenTree
from swiftrl.models.load.load_model import vision_modules
from swiftrl.models.load.lora import REFERENCE, decoder_of
from swiftrl.models.load.nf4 import Nf4Linear
from swiftrl.models.memory import ModelShape, experts_per_token, layer_configs, layer_widths, patches_per_token

_UNMULTIPLIED = re.compile(rf"bias$|position_embedding|audio|\.head\.|\.{REFERENCE}\.")
"""Biases, tables, the parts of a tower that an image's features do not go through, and the reference's adapter."""
_BEFORE_MERGING = re.compile(r"\b(blocks|layers?)\.\d|patch_embed")
_ATTENDING = {"full_attention", "sliding_attention", "attention", "hybrid", "hybrid_sliding", "chunked_attention"}


class Flops(NamedTuple):
    weights: float
    attention: float


class _Product(NamedTuple):
    name: str
    shape: Sequence[int]
    flops: int
    """For one input, forward and backward."""


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _shape(weight: nn.Parameter) -> Sequence[int]:
    """ZeRO-3 empties a weight, and notes its shape."""
    return getattr(weight, "ds_shape", weight.shape)


def _products(root: nn.Module, prefix: str, after_trained: bool) -> Iterator[_Product]:
    """A product is made forward, again for its weight if that is trained, and for its input if an earlier one is."""
    for path, module in root.named_modules(prefix=prefix):
        weights = [(name, _shape(w), w.requires_grad) for name, w in module.named_parameters(path, recurse=False)]
        if isinstance(module, Nf4Linear):
            weights.append((path, (module.out_features, module.in_features), False))
        for name, shape, trained in weights:
            if len(shape) > 1 and not isinstance(module, nn.Embedding) and not _UNMULTIPLIED.search(name):
                to_input = after_trained and "patch_embed" not in name
                yield _Product(name, shape, 2 * math.prod(shape) * (1 + trained + to_input))
            after_trained |= trained


def _routed_share(product: _Product, config: Any) -> float:
    """The share of the tokens that a weight sees. NaN for an expert whose routing the config does not state."""
    stated = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    experts, chosen = next(filter(None, stated), None), experts_per_token(config)
    stacked = len(product.shape) == 3 and (product.shape[0] == experts or "moe" in product.name)
    if not stacked and ".experts." not in product.name:
        return 1
    return chosen / experts if chosen and isinstance(experts, int) else math.nan


def _query_widths(config: Any) -> Counter[int | None]:
    """Summed over the layers that attend, by their window."""
    kinds, widths = getattr(config, "layer_types", None) or (), Counter[int | None]()
    configs = layer_configs(config)
    for index, layer in enumerate(layer_widths(config) if hasattr(configs[0], "num_attention_heads") else ()):
        # Without `layer_types`, a window holds for every layer.
        kind = kinds[index] if index < len(kinds) else "sliding_attention"
        window = getattr(configs[index], "sliding_window", None) if "sliding" in kind else None
        widths[window] += layer["query_width"] if kind in _ATTENDING else 0
    return widths


def _causal_pairs(tokens: int, window: int | None) -> int:
    """Of a query and a key, among a conversation's first tokens."""
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) // 2 + (tokens - seen) * seen


def _window_pairs(length: int, window: int) -> int:
    """Along one side of an image that is cut into windows."""
    return length // window * window**2 + (length % window) ** 2


class TowerFlops:
    """A vision tower with its projector."""

    def __init__(self, model: Any) -> None:
        towers, self._config = vision_modules(model), model.config.vision_config
        self.trained = any(map(_trains, towers))
        self._image_token, self._patches = image_token(model), patches_per_token(model.config)
        self._per_token, after_trained = 0, False
        for name, tower in model.base_model.named_children():
            if tower in towers:
                for product in _products(tower, name, after_trained):
                    self._per_token += product.flops * (self._patches if _BEFORE_MERGING.search(product.name) else 1)
                after_trained |= _trains(tower)
        shape = ModelShape.of(self._config)
        self._layers, self._per_pair = shape.layers, 4 * shape.query_width * (3 if self.trained else 1)

    def __call__(self, content: Prompt) -> Flops:
        tokens = int(np.count_nonzero(content.ids.numpy() == self._image_token))
        return Flops(tokens * self._per_token, self._pairs(content, tokens * self._patches) * self._per_pair)

    def _pairs(self, content: Prompt, patches: int) -> float:
        """Over all layers. A patch attends to its window, its image, or its tile where those have one size."""
        config = self._config
        if (grids := content.inputs.get("image_grid_thw")) is None:
            side, patch = getattr(config, "image_size", None), getattr(config, "patch_size", None)
            tile = np.broadcast_to(np.floor_divide(side, patch), 2).prod() if side and patch else math.inf
            return self._layers * patches * min(float(tile), patches / len(content.images))
        whole = sum(frames * (rows * columns) ** 2 for frames, rows, columns in grids.tolist())
        if (full := getattr(config, "fullatt_block_indexes", None)) is None:
            return self._layers * whole
        side, windowed = config.window_size // config.patch_size, len(set(range(self._layers)) - set(full))
        within = sum(t * _window_pairs(h, side) * _window_pairs(w, side) for t, h, w in grids.tolist())
        return (self._layers - windowed) * whole + windowed * within


class BackboneFlops:
    """A decoder with its tower and its output layer."""

    def __init__(self, backbone: Backbone) -> None:
        model, config = backbone.model, backbone.model.config.get_text_config()
        self._backbone, self._widths = backbone, _query_widths(config)
        self.tower = TowerFlops(model) if vision_modules(model) else None
        first = layer_configs(config)[0]
        products = _products(decoder_of(model), "decoder", self.tower is not None and self.tower.trained)
        self._per_token = sum(product.flops * _routed_share(product, first) for product in products)
        output = () if backbone.output_layer is None else _products(backbone.output_layer, "output", True)
        self._per_logprob = sum(product.flops for product in output)

    def __call__(self, groups: Sequence[Group], request: Request) -> Flops:
        backbone = self._backbone
        tree = TokenTree(image_token(backbone.model))
        for group in groups:
            prompt = tree.add([group.prompt])
            for response in group.responses:
                tree.add(response.pieces(with_last_token=bool(request.pooling) or backbone.router_loss), prompt)
        logprobs = sum(group.response_tokens for group in groups) if request.logprobs else 0
        if request.prompt_logprobs:
            logprobs += sum(len(text_positions(group.prompt.ids, request.placeholders)) for group in groups)
        weights = len(tree) * self._per_token + logprobs * self._per_logprob
        if request.divergence and backbone.teacher is not None:
            weights += logprobs * 2 * backbone.teacher.window.total * backbone.teacher.weight.shape[1]
        runs = [(segment.prefix(), segment.prefix() + len(segment.own)) for segment in tree.segments]
        # Two products forward and four backward, of two operations an element.
        attention = 12 * sum(
            width * (_causal_pairs(stop, window) - _causal_pairs(start, window))
            for window, width in self._widths.items()
            for start, stop in runs
        )
        images = self._images(groups)
        return Flops(weights + sum(i.weights for i in images), attention + sum(i.attention for i in images))

    def _images(self, groups: Sequence[Group]) -> list[Flops]:
        """Without those whose features were made ahead of the update."""
        ahead = self._backbone.shares_features and self._backbone.family is not None
        contents = {content.signature: content for group in groups for content in group.pictured}.values()
        return [self.tower(content) for content in contents if self.tower and not (ahead and content.features)]


@dataclass(frozen=True)
class UpdateFlops:
    policy: BackboneFlops | None
    """None for an encoder-decoder, which is not counted."""
    critic: BackboneFlops | None = None

    @classmethod
    def of(cls, root: RootModule) -> "UpdateFlops":
        if root.policy.model.config.is_encoder_decoder:
            return cls(None)
        return cls(BackboneFlops(root.policy), None if root.critic is None else BackboneFlops(root.critic))

    def __call__(self, groups: Sequence[Group], request: Request) -> float:
        """Of the forward and the backward pass over these groups. NaN for a model that is not counted."""
        if self.policy is None:
            return math.nan
        critic = self.critic(groups, Request(logprobs=False)) if self.critic and request.values else ()
        return sum((*self.policy(groups, request), *critic))
