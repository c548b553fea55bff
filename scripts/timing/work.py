"""The work that both sides of the benchmark do."""

from dataclasses import dataclass, replace
from typing import Any

from timing.tools import ALWAYS_CALLS

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KL_COEF = 0.01
LORA_RANK = 16
# The language model's linear layers, for the Llama, Qwen and Gemma families.
LORA_TARGETS = r"(?!.*vis).*\.((q|k|v|o|out|gate|up|down)_proj|in_proj_\w+)"


@dataclass(frozen=True)
class Work:
    trainer: str
    model: str
    """A name on the hub, a folder, or one of `SCALE_MODELS`."""
    data: str
    prompts: int
    samples: int = 8
    tokens: int = 16
    updates: int = 1
    """A step's prompts are divided among this many."""
    image_side: int | None = None
    """The data's pictures are first resized to this many pixels square."""
    system_tokens: int = 0
    """Of a system prompt that all rows have."""
    turns: int = 1
    """With more, `tokens` are an episode's. Without `tools`, the work is compared with our own single turns."""
    tools: bool = False
    """The turns are equally long, and each but the last calls a tool."""
    context: int = 1
    """With more, one sequence of `tokens` is split among this many processes, and compared with one process."""
    checkpointing: bool = False
    lora: bool = True
    trl_micro_batches: tuple[int, ...] = ()
    """The sizes that TRL is tried with; none where it has no such trainer."""
    shared_prefix: bool | None = None
    """If set, the work is compared with our own other forward."""
    steps: int = 3
    """swiftrl's timed steps."""
    trl_steps: int = 1
    """TRL's, of which the quickest counts. Where they are short, the first is noticeably slower."""
    small_warm_up: bool = False
    """On a CPU, swiftrl's warm-up step has small pictures and few tokens, as TRL's always has."""
    flops: bool = False
    """Count swiftrl's matrix products, which takes one more step."""
    device: str = "cpu"
    engine: str = "builtin"

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "bfloat16"

    @property
    def online(self) -> bool:
        return self.trainer in ("grpo", "papo")

    @property
    def processor(self) -> dict[str, Any]:
        splitting = {"do_image_splitting": False} if "SmolVLM" in self.model else {}
        return splitting | ({"response_template": ALWAYS_CALLS} if self.tools else {})

    def warm_up(self) -> "Work":
        """The same code on very little."""
        small = replace(self, prompts=1, updates=1, samples=2, tokens=2 * self.turns, system_tokens=0)
        return replace(small, image_side=112) if self.image_side else small


_PAPER = Work("papo", "qwen2_5_vl", "puzzlevqa", 3, samples=5, tokens=400, updates=3, image_side=896, lora=False)
_GRPO = Work("grpo", VISION_MODEL, "puzzlevqa", 2, trl_micro_batches=(1, 2))
_TEXT = Work("grpo", TEXT_MODEL, "gsm8k", 2, tokens=64)
_CONTEXT = Work("sft", TEXT_MODEL, "gsm8k", 1, tokens=4096, context=2)
WORKS = {
    "papo-paper": replace(_PAPER, trl_micro_batches=(1, 5), steps=2, small_warm_up=True),
    "grpo-image": replace(_GRPO, flops=True),
    "grpo-image-long": replace(_GRPO, tokens=128, steps=2),
    "grpo-image-full": replace(_GRPO, lora=False),
    "papo-image": replace(_GRPO, trainer="papo", trl_micro_batches=()),
    "grpo-image-x10": replace(_GRPO, prompts=20, trl_micro_batches=()),
    "grpo-text": replace(_TEXT, trl_micro_batches=(1, 4), trl_steps=2),
    "grpo-text-system": replace(_TEXT, prompts=8, samples=2, system_tokens=1000, trl_micro_batches=(1,), steps=2),
    "grpo-tools": replace(_TEXT, turns=4, tools=True, trl_micro_batches=(1, 2), steps=2),
    "sft-mixed": Work("sft", TEXT_MODEL, "pandalm_prefs", 16, trl_micro_batches=(1, 2), trl_steps=2),
    "dpo-text": Work("dpo", TEXT_MODEL, "pandalm_prefs", 16, trl_micro_batches=(1, 2), trl_steps=2),
    "dpo-image": Work("dpo", VISION_MODEL, "puzzlevqa", 4, trl_micro_batches=(1, 2)),
    "rm-text": Work("rm", TEXT_MODEL, "wmt_mqm_ted_zhen", 4, trl_micro_batches=(4, 8, 16)),
    "turns-text": Work("grpo", TEXT_MODEL, "gsm8k", 1, tokens=64, turns=4),
    "turns-image": Work("grpo", VISION_MODEL, "puzzlevqa", 1, tokens=64, turns=4),
    "context-text": _CONTEXT,
    "context-text-checkpointing": replace(_CONTEXT, checkpointing=True),
    "prefix-qwen3_5": Work("grpo", "qwen3_5", "puzzlevqa", 1, shared_prefix=True),
    "prefix-gemma3": Work("grpo", "gemma3", "puzzlevqa", 1, shared_prefix=True),
}


def go_on(messages: list[dict[str, Any]]) -> str:
    """An interaction that takes no time."""
    return "Go on."


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Free to compute, and different within a group, so that no group can be skipped."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]
