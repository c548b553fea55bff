"""swiftrl's side of the benchmark."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

import swiftrl
from swiftrl.api.assembly import assemble
from swiftrl.config.compose import compose
from swiftrl.distributed.joining import join
from swiftrl.engine.step import Stepper
from timing.work import KL_COEF, LORA_RANK, LORA_TARGETS, Work, reward, rows


def settings_for(work: Work, data: Path, folder: Path) -> Any:
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows(work, data)), encoding="utf-8")
    values: dict[str, Any] = {
        "model": {"path": work.model, "dtype": work.dtype, "processor": work.processor},
        "data": {"train": str(file), "shuffle": False},
        "trainer": {"name": work.trainer},
        "train": {"steps": 10**6, "prompts_per_step": work.prompts},
        "launch": {"processes": 1},
    }
    if work.lora:
        values["model"]["lora"] = {"r": LORA_RANK, "targets": LORA_TARGETS}
    if work.trainer in ("grpo", "papo"):
        swiftrl.register_reward("benchmark", reward)
        values["trainer"]["kl_coef"] = KL_COEF
        values["rewards"] = {"benchmark": {"weight": 1.0}}
        lengths = {"group_size": work.samples, "max_new_tokens": work.tokens, "ignore_eos": True}
        values["rollout"] = {"engine": work.engine, **lengths}
    return compose([], values).settings


def time_ours(work: Work, data: Path, folder: Path, steps: int) -> dict[str, Any]:
    settings = settings_for(work, data, folder)
    with assemble(settings, join(settings.launch), train=True) as (context, trainer):
        stepper = Stepper(context, trainer)
        # The warm-up step is also the one whose matrix products are counted. vLLM's CUDA graphs hide theirs.
        counter = FlopCounterMode(display=False)
        with counter if work.engine == "builtin" else nullcontext():
            stepper.step(1)
        metrics = [stepper.step(step)[0] for step in range(2, steps + 2)]
    phases = [name for name in metrics[0] if name.startswith("time/") and name != "time/step"]
    return {
        "seconds": [line["time/step"] for line in metrics],
        "peaks_gb": [line["memory/peak_gb"] for line in metrics],
        "peak_gb": metrics[-1]["memory/peak_gb"],
        "phases": {name.removeprefix("time/"): sum(line[name] for line in metrics) / steps for name in phases},
        "flops": counter.get_total_flops(),
        "trained": sum(weight.numel() for weight in context.models.root.parameters() if weight.requires_grad),
    }
