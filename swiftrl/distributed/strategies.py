"""From `launch.strategy` to its implementation."""

from __future__ import annotations

import torch

from swiftrl.config.settings import Settings
from swiftrl.distributed.ddp import Replicated
from swiftrl.distributed.strategy import Strategy
from swiftrl.distributed.world import World
from swiftrl.distributed.zero import Zero
from swiftrl.distributed.zero3 import Zero3


def make_strategy(settings: Settings, world: World, dtype: torch.dtype) -> Strategy:
    match settings.launch.strategy:
        case "ddp":
            return Replicated(settings, world, dtype)
        case "zero1" | "zero2":
            return Zero(settings, world, dtype)
        case "zero3":
            return Zero3(settings, world, dtype)
        case "fsdp2":
            from swiftrl.distributed.fsdp import FullySharded  # Slow to import.

            return FullySharded(settings, world, dtype)
