"""Making a newly loaded model faster or smaller, without changing what it computes."""

from collections.abc import Sequence
from functools import partial
from inspect import signature, unwrap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP

from swiftrl.distributed.devices import is_gpu
from swiftrl.models.kernels.gated_mlp import GatedMlp
from swiftrl.models.kernels.patch_embedding import embed_patches
from swiftrl.models.kernels.rms_norm import normalise
from swiftrl.models.kernels.vision_attention import join_windows


def _copies(module: nn.Module, original: type[nn.Module]) -> bool:
    """Families copy one another's layers. One that adds a clamp or a factor has the same parts, but other code."""
    own, other = (unwrap(kind.forward).__code__ for kind in (type(module), original))
    return (own.co_code, own.co_names, own.co_consts) == (other.co_code, other.co_names, other.co_consts)


def _is_gated_silu(module: nn.Module) -> bool:
    same = hasattr(module, "gate_proj") and (_copies(module, LlamaMLP) or _copies(module, Qwen2_5_VLMLP))
    return same and isinstance(module.act_fn, SiLUActivation | nn.SiLU) and len(list(module.children())) == 4


def is_fusable_norm(module: nn.Module) -> bool:
    return hasattr(module, "variance_epsilon") and _copies(module, LlamaRMSNorm)


def _contiguous(_: nn.Module, __: Any, patches: Any) -> Any:
    return patches.contiguous() if isinstance(patches, Tensor) else patches


def tune(decoder: nn.Module, towers: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    parts: list[Any] = [part for tower in towers for part in tower.modules()]
    for module in (*decoder.modules(), *parts):
        for name, child in module.named_children():
            if _is_gated_silu(child):
                setattr(module, name, GatedMlp(child))
        if is_fusable_norm(module):
            module.forward = partial(normalise, module)
    for part in parts:
        if type(part).__name__.endswith("VisionEmbeddings"):
            # The patches come out transposed. Every residual sum would stay so, and every norm would have to copy it.
            part.register_forward_hook(_contiguous)
        elif type(part) is nn.Conv3d and is_gpu(device):
            # A CPU keeps the convolution, whose rounding does not depend on the other images of a batch.
            part.forward = partial(embed_patches, part)  # type: ignore[method-assign]
    fused = [part for part in parts if hasattr(part, "qkv") and "cu_seqlens" in signature(part.forward).parameters]
    if fused and all(hasattr(fused[0], name) for name in ("config", "head_dim")):
        join_windows(fused[0].config, fused[0].head_dim, device, dtype)
