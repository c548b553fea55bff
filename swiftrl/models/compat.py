"""What differs between releases of transformers, and the one private attribute of peft that is relied on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def enable_activation_checkpointing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # Only the reentrant kind needs this hook, which would send gradients through a frozen vision tower.
    model.disable_input_require_grads()


@contextmanager
def active_adapters(layers: Sequence[Any], names: list[str]) -> Iterator[None]:
    """Switch peft layers to other adapters, or none.

    peft's own switches also flip `requires_grad`, which FSDP records for good on its first forward.
    """
    before = [layer._active_adapter for layer in layers]
    try:
        for layer in layers:
            layer._active_adapter = names
        yield
    finally:
        for layer, active in zip(layers, before, strict=True):
            layer._active_adapter = active
