"""From `launch.strategy` to its implementation."""

from __future__ import annotations

import torch

from swiftrl.config.settings import Settings
from swiftrl.distributed.ddp import Replicated
from swiftrl.distributed.strategy import Strategy
from swiftrl.distributed.world import World


def make_strategy(settings: Settings, world: World, dtype: torch.dtype) -> Strategy:
    if settings.launch.strategy != "ddp":
        raise NotImplementedError(settings.launch.strategy)
    return Replicated(settings, world, dtype)
