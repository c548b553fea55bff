"""LoRA adapters: adding and merging them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from swiftrl.config.sections.model import LoraSettings
from swiftrl.messages import UserError
from swiftrl.models.load.compat import import_bitsandbytes, layers_that_peft_refuses, use_lora_layer

TRAINED = "default"
REFERENCE = "reference"
PEFT_PREFIX = "base_model.model."
SCORE_KEY = PEFT_PREFIX + "score.weight"


class FusedLinear(lora.Linear):
    """Plain LoRA in which the product with B is added straight into the base layer's result.

    peft's forward makes three more tensors of that size, and under autocast two copies of the input.
    There is no dropout, which swiftrl turns off everywhere.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged or not is_mergeable(self):
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        result = self.base_layer(rows)
        for name in self.active_adapters:
            if name in self.lora_A:
                up: Any = self.lora_B[name].weight
                # Contiguous, so that its gradient is made in the shape that multiplies fastest.
                result.addmm_(self.lora_A[name](rows), up.T.to(result.dtype).contiguous(), alpha=self.scaling[name])
        return result.unflatten(0, x.shape[:-1])


def _fused_where_plain(target: nn.Module, name: str, config: LoraConfig, **options: Any) -> FusedLinear | None:
    """None leaves the choice to peft, which has layers of its own for subclasses, such as quantised ones."""
    plain = type(target) is nn.Linear and not config.fan_in_fan_out and options.get("parameter_name") is None
    return FusedLinear(target, name, config=config, **options) if plain else None


def adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def use_fused_layers(config: LoraConfig) -> None:
    use_lora_layer(config, _fused_where_plain)


def adapts_output_layer(model: Any) -> bool:
    return isinstance(model.get_output_embeddings(), BaseTunerLayer | AuxiliaryTrainingWrapper)


def decoder_of(model: Any) -> Any:
    return model.get_decoder() if model.get_decoder() is not model else model.base_model


def _stacks(model: Any) -> list[Any]:
    """The language model."""
    return [model.get_encoder(), decoder_of(model)] if model.config.is_encoder_decoder else [decoder_of(model)]


def _task(model: Any) -> str | None:
    if not model.can_generate():
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def linear_names(model: Any) -> list[str]:
    """Of the language model's linear layers, adapted or not."""
    modules = (named for stack in _stacks(model) for named in stack.named_modules())
    head = model.get_output_embeddings()
    names = (name for name, module in modules if isinstance(module, nn.Linear | Conv1D) and module is not head)
    # A router stays as it is: several models read its weight directly.
    leaves = {
        name.removesuffix(".base_layer").rpartition(".")[2] for name in names if not re.search(r"lora_|router\.", name)
    }
    return sorted(leaves - {"gate", "router"} - layers_that_peft_refuses(model.config))


def expert_weights(model: Any) -> dict[str, Tensor]:
    """A mixture's experts are not layers, but one stacked weight for each projection."""
    named = decoder_of(model).named_parameters()
    return {name: weight for name, weight in named if weight.ndim == 3 and re.search("expert|moe", name)}


def _expert_names(model: Any) -> set[str]:
    return {".".join(name.replace(".base_layer", "").split(".")[-2:]) for name in expert_weights(model)}


def expert_layers(model: nn.Module) -> list[Any]:
    """The adapters on stacked experts. ZeRO-3 empties a weight, so its shape is not asked."""
    return [layer for layer in model.modules() if isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1]


def unadapted_experts(model: Any) -> list[str]:
    """The targets that would reach the experts, where there is an adapter and it reaches none."""
    return sorted(_expert_names(model)) if adapter_layers(model) and not expert_layers(model) else []


def _wrapped_namesakes(model: Any, targets: list[str]) -> list[str]:
    """Gemma 4's towers name their projections as its language model does, but wrap each in what peft cannot adapt."""
    shared = set(targets) & set(linear_names(model))
    own = {module for stack in _stacks(model) for module in stack.modules()}
    wrappers = (name for name, module in model.named_modules() if module not in own and hasattr(module, "linear"))
    return [name for name in wrappers if name.rpartition(".")[2] in shared]


def new_adapter(model: Any, settings: LoraSettings, fused: bool = False) -> Any:
    """Add a trainable adapter to `model`, in place, and return the PeftModel that knows how to save it."""
    decoder, leaves, experts = decoder_of(model), linear_names(model), _expert_names(model)
    stacks = _stacks(model)
    paths = [re.escape(name) for name, module in model.named_modules() if module in stacks]
    prefix = paths[0] if len(paths) == 1 else f"({'|'.join(paths)})"
    targets = settings.targets or rf"{prefix}\.(.*\.)?({'|'.join(leaves)})"
    listed = targets if isinstance(targets, list) else []
    known = f"The language model has {', '.join([*leaves, *sorted(experts)])}."
    names = [name for name, _ in model.named_modules()]
    for target in listed:
        if target not in experts and not any(f".{name}".endswith(f".{target}") for name in names):
            raise UserError(f'model.lora.targets: the model has no module "{target}". {known}')
    config = LoraConfig(
        r=settings.r,
        lora_alpha=int(settings.alpha) if settings.alpha == int(settings.alpha) else settings.alpha,
        target_modules=[target for target in listed if target not in experts] if listed else targets,
        exclude_modules=_wrapped_namesakes(model, listed) or None,
        target_parameters=sorted(experts.intersection(listed)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in decoder.modules()),
        task_type=_task(model),
    )
    if fused:
        use_fused_layers(config)
    import_bitsandbytes()
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, re.error) as error:
        form = "" if listed else " One string is a regular expression for a whole path; names go in a list, as [a,b]."
        raise UserError(f"model.lora.targets: {error}\n{known}{form}") from error
    if adapts_output_layer(model):
        raise UserError(
            "model.lora.targets: an adapter on the output layer is not supported. Leave lm_head out, or train in full."
        )
    return adapted


def unfuse_state_space_layers(model: nn.Module) -> None:
    """In training mode, Mamba's GPU kernel is handed its projections' weights, which leaves their adapters out."""

    def leave_training_mode(layer: nn.Module, _: object) -> None:
        layer.training = False

    for layer in model.modules():
        handed_over = (getattr(layer, name, None) for name in ("x_proj", "out_proj"))
        if hasattr(layer, "D") and any(isinstance(projection, BaseTunerLayer) for projection in handed_over):
            layer.register_forward_pre_hook(leave_training_mode)


def is_mergeable(layer: Any) -> bool:
    """Whether the layer is exactly `base + scale B A`, as plain LoRA on a linear layer is."""
    return type(layer) in (lora.Linear, FusedLinear) and not layer.lora_variant and not any(layer.lora_bias.values())


def merge(layer: Any, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """A new tensor: the stored base weight never changes."""
    left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    return weight.to(torch.float32, copy=True).addmm_(left.float(), right.float(), alpha=layer.scaling[TRAINED])


def _merge_experts(layer: Any, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """peft stacks the experts' A by rows and interleaves their B by columns. The result keeps the base's dtype."""
    down, up = down.float().unflatten(0, (len(weight), -1)), up.float().unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    left, right = (down.mT, up.mT) if getattr(layer.get_base_layer(), "is_transposed", False) else (up, down)
    merged = torch.empty_like(weight)
    for expert, own in enumerate(weight):
        merged[expert] = own.float().addmm(left[expert], right[expert], alpha=layer.scaling[TRAINED])
    return merged


def merged_weights(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The model's `weights`, as those of the plain model with the adapter merged in."""
    experts = expert_layers(model)
    if not all(is_mergeable(layer) or layer in experts for layer in adapter_layers(model)):
        raise UserError("Only plain LoRA on linear layers and experts can be sent to vLLM. Set rollout.engine=builtin.")
    # By the name of each of its three parts: an adapted weight's layer, and the names of all three.
    adapted: dict[str, tuple[Any, list[str]]] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer) and TRAINED in layer.lora_A:
            base = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
            parts = [base, *(f"{path}.lora_{factor}.{TRAINED}.weight" for factor in "AB")]
            adapted |= dict.fromkeys(parts, (layer, parts))
    held: dict[str, Tensor] = {}
    for stored, weight in weights:
        name = stored if ".lora_" in stored else stored.replace(".base_layer", "")
        if name in adapted:
            held[name], (layer, parts) = weight.clone(), adapted[name]
            if held.keys() >= set(parts):
                yield parts[0], (_merge_experts if layer in experts else merge)(layer, *map(held.pop, parts))
        elif ".lora_" not in name:
            yield name, weight
