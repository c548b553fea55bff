"""Counting the weights of a job's models, on the meta device: only configs are read."""

from dataclasses import dataclass
from typing import Any

from swiftrl.config.methods import reference_of
from swiftrl.config.sections.model import ModelSettings
from swiftrl.config.settings import Settings
from swiftrl.data.encode.encoder import Encoder
from swiftrl.distributed.half_linear import half_layers
from swiftrl.engine.models import find_companion, find_policy
from swiftrl.engine.protocol import Needs
from swiftrl.models.backbone import stacked_layers, transformer_blocks
from swiftrl.models.kernels.tuning import is_fusable_norm
from swiftrl.models.load import lora
from swiftrl.models.load.empty_model import empty_model
from swiftrl.models.load.load_model import choose_family, vision_modules
from swiftrl.models.load.locate import ModelSource
from swiftrl.models.load.nf4 import nf4_layers
from swiftrl.models.load.stored_adapter import shares_base
from swiftrl.models.memory import ModelShape, experts_per_token, patches_per_token
from swiftrl.models.split.tensor_plan import TensorSplit, tensor_split
from swiftrl.rewards.reward_model import find_reward_model


@dataclass(frozen=True)
class WeightCounts:
    """Counts of one model's weights."""

    total: int
    trained: int
    adapted_experts: int
    """In the stacked experts that have an adapter."""
    active: int
    """Without the experts that a token does not go through."""
    half: int
    """Frozen, and able to keep their checkpoint's 16 bits under float32 arithmetic."""
    nf4: int
    """Frozen, and kept in 4 bits."""
    largest_nf4: int
    """In one linear layer, which is unpacked to be used."""
    decoder: int
    """In the language model's layers, without those that the sampler does not copy: experts, and those in 4 bits."""
    block: int
    """In the largest layer."""
    outside_blocks: int
    text: ModelShape
    vision: ModelShape | None
    patches_per_token: int
    trains_vision: bool
    has_adapter: bool
    shared_prefix: bool
    tensor_split: TensorSplit


@dataclass(frozen=True)
class JobWeightCounts:
    policy: WeightCounts
    critic: WeightCounts | None
    reference: WeightCounts | None
    """None also where the policy's own base is the reference."""
    rewards: tuple[WeightCounts, ...]

    def can_split(self, context: int, tensor: int) -> bool:
        """Reward models stay whole."""
        models = filter(None, (self.policy, self.critic, self.reference))
        return all((context == 1 or m.shared_prefix) and m.tensor_split.largest % tensor == 0 for m in models)


def count_weights(settings: Settings, needs: Needs, encoder: Encoder) -> JobWeightCounts:
    model, (ref_path, ref_key) = settings.model, reference_of(settings.trainer)
    source = find_policy(settings, needs)
    policy, critic, reference = _count(source, model, model.quantize), None, None
    if needs.critic_path:
        other = find_companion(settings, encoder, needs.critic_path, "trainer.critic.path")
        critic = _count(other, model, model.quantize)
    if needs.reference:
        other = find_companion(settings, encoder, ref_path, ref_key) if ref_path else source
        reference = None if policy.has_adapter and shares_base(source, other) else _count(other, None, model.quantize)
    rewards = tuple(
        _count(find_reward_model(reward.model, f"rewards.{name}.model", model.trust_remote_code), None)
        for name, reward in settings.rewards.items()
        if reward.model and needs.language_head and settings.has_rewards
    )
    return JobWeightCounts(policy, critic, reference, rewards)


def _count(source: ModelSource, settings: ModelSettings | None, quantize: str | None = None) -> WeightCounts:
    """Without `settings` the model is frozen."""
    model = empty_model(source, settings)
    towers = vision_modules(model)
    seeing = {part for tower in towers for part in tower.modules()}
    blocks = {block: _size(block) for block in transformer_blocks(model)}
    shared = choose_family(source, settings.shared_prefix if settings else "auto")[0] is not None
    public = settings is None and source.is_classifier and not source.reward
    half = half_layers(stacked_layers(model)) if shared and not public else []
    experts, chosen = lora.expert_weights(model).values(), experts_per_token(source.config.get_text_config())
    in_experts = sum(weight.numel() for weight in experts)
    nf4 = {layer: layer.weight.numel() for layer in nf4_layers(model).values()} if quantize else {}
    copied = [size - sum(nf4.get(part, 0) for part in b.modules()) for b, size in blocks.items() if b not in seeing]
    config = source.config
    text = (
        ModelShape.of_encoder_decoder(config) if source.is_encoder_decoder else ModelShape.of(config.get_text_config())
    )
    if shared and any(map(is_fusable_norm, model.get_decoder().modules())):
        text = text.with_fused_norms()
    return WeightCounts(
        total=_size(model),
        adapted_experts=sum(layer.get_param().numel() for layer in lora.expert_layers(model)),
        active=_size(model) - in_experts + chosen * sum(weight[0].numel() for weight in experts),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        half=sum(layer.weight.numel() for _, _, layer in half if layer not in nf4),
        nf4=sum(nf4.values()),
        largest_nf4=max(nf4.values(), default=0),
        decoder=sum(copied) - in_experts,
        block=max(blocks.values(), default=0),
        outside_blocks=_size(model) - sum(blocks.values()),
        text=text,
        vision=ModelShape.of(source.config.vision_config) if towers else None,
        patches_per_token=patches_per_token(source.config) if towers else 0,
        trains_vision=any(weight.requires_grad for tower in towers for weight in tower.parameters()),
        has_adapter=bool(lora.adapter_layers(model)),
        shared_prefix=shared,
        tensor_split=TensorSplit() if source.is_encoder_decoder else tensor_split(model),
    )


def _size(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())
