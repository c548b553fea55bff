"""The built-in rewards, each a plain function with TRL's signature, and the way to add one by name."""

from swiftrl.rewards.boxes import iou
from swiftrl.rewards.correctness import accuracy
from swiftrl.rewards.judging import judge
from swiftrl.rewards.registry import register_reward
from swiftrl.rewards.shaping import format, overlong, repetition

__all__ = ["accuracy", "format", "iou", "judge", "overlong", "register_reward", "repetition"]
