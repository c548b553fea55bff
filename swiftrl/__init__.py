"""Post-train language and vision-language models. The names here are the public API; the rest is internal."""

import pkgutil
from typing import Any

# Resolved on first use, so that the command line can refuse a mistyped key before torch is imported.
_PUBLIC = {
    "train": "api.library",
    "evaluate": "api.library",
    "load_reward_model": "api.library",
    "register_trainer": "trainers.registry",
    "register_reward": "rewards",
    "register_callback": "engine.callbacks",
    "Callback": "engine.callbacks",
    "UserError": "messages",
    "Trainer": "trainers.base",
    "OnlineTrainer": "trainers.online",
    "TrainerSettings": "config.methods",
    "OnlineSettings": "config.methods",
    "Loss": "engine.protocol",
    "Needs": "engine.protocol",
    "Output": "models.backbone",
    "Example": "groups",
    "Group": "groups",
    "Prompt": "groups",
    "Response": "groups",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return pkgutil.resolve_name("swiftrl.rewards:")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'swiftrl' has no attribute {name!r}")
    return pkgutil.resolve_name(f"swiftrl.{_PUBLIC[name]}:{name}")
