"""The only module that imports TRL, whose internals move often."""

from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

__all__ = ["get_repetition_penalty_reward", "get_soft_overlong_punishment"]
