"""swiftrl's side of the benchmark."""

import json
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import swiftrl
from swiftrl.api.setup import assemble
from swiftrl.config.compose.composer import compose
from swiftrl.distributed.launch.join import join
from swiftrl.engine.step import Stepper
from swiftrl.groups import Group
from swiftrl.rollout.drafts import Draft
from timing.inputs import model_path, rows, system_prompt, tool_template_file
from timing.work import KL_COEF, LORA_RANK, LORA_TARGETS, Work, reward

# Formulas for the kernels that torch's counter lacks: a product added in place, and attention on a CPU.
_UNCOUNTED = {
    torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, *_, **__: 4 * math.prod(query) * key[2]
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda _, query, key, *__, **___: 10 * math.prod(query) * key[2]
    ),
}


def settings_for(work: Work, data: Path, folder: Path, lines: list[dict[str, Any]] | None = None) -> Any:
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in lines or rows(work, data, folder)), encoding="utf-8")
    values: dict[str, Any] = {
        "model": {"path": model_path(work, folder), "dtype": work.dtype, "processor": work.processor},
        "data": {"train": str(file), "shuffle": False, "system_prompt": system_prompt(work, data)},
        "trainer": {"name": work.trainer},
        "train": {"steps": 10**6, "prompts_per_step": work.prompts},
        "launch": {"processes": 1},
    }
    if work.updates > 1:
        values["train"]["prompts_per_update"] = work.prompts // work.updates
    if work.shared_prefix is not None:
        values["model"]["shared_prefix"] = work.shared_prefix
    if work.lora:
        values["model"]["lora"] = {"r": LORA_RANK, "targets": LORA_TARGETS}
    if work.online:
        swiftrl.register_reward("benchmark", reward)
        values["trainer"]["kl_coef"] = KL_COEF
        values["rewards"] = {"benchmark": {"weight": 1.0}}
        lengths = {"group_size": work.samples, "max_new_tokens": work.tokens, "ignore_eos": True}
        values["rollout"] = {"engine": work.engine, **lengths}
    if work.tools:
        values["data"]["chat_template"] = str(tool_template_file(work, folder))
        values["environment"] = {"tools": ["timing.tools:calculate"], "max_turns": work.turns}
    elif work.turns > 1:
        values["environment"] = {"interaction": "timing.work:go_on", "max_turns": work.turns}
    return compose([], values).settings


def _equal_turns(length: int) -> Any:
    advance = Draft.advance
    return mock.patch.object(Draft, "advance", lambda draft, _: advance(draft, len(draft.ids) % length == 0))


def _small_step(stepper: Stepper, tokens: int) -> None:
    """It has as many updates as a full one, so it too makes the optimizer's state and passes PAPO's self-check."""
    rollouts = stepper.context.rollouts
    assert rollouts is not None
    with mock.patch.object(rollouts, "sampling", replace(rollouts.sampling, max_new_tokens=tokens)):
        stepper.step(1)
    if stepper.context.settings.trainer.name == "papo" and not stepper.trainer.state.get("self_check_passed"):
        raise RuntimeError("PAPO's self-check did not pass in the small warm-up step, so a timed one would run it.")


def _counts(metrics: dict[str, float], groups: list[Group]) -> dict[str, float]:
    """A step's tokens and calls, with a prompt counted for each of its responses."""
    responses = [response for group in groups for response in group.responses]
    return {
        "prompt": sum(len(group.prompt) * len(group.responses) for group in groups),
        "response": sum(len(response.ids) for response in responses),
        "read": sum(response.observed_tokens for response in responses),
        "calls": metrics.get("tools/calls", 0) * len(responses),
    }


def time_ours(work: Work, data: Path, folder: Path, steps: int, flops: bool = True) -> dict[str, Any]:
    small, lines = work.small_warm_up and work.device == "cpu", rows(work, data, folder)
    if small:
        lines = rows(replace(work.warm_up(), prompts=work.prompts), data, folder) + lines * (steps + 1)
    settings = settings_for(work, data, folder, lines)
    script = _equal_turns(work.tokens // work.turns) if work.tools else nullcontext()
    with assemble(settings, join(settings.launch), train=True) as (context, trainer), script:
        stepper = Stepper(context, trainer)
        if small:
            _small_step(stepper, work.warm_up().tokens)
        else:
            stepper.step(1)

        def timed(step: int) -> tuple[dict[str, float], dict[str, float]]:
            line, groups = stepper.step(step)
            return line, _counts(line, groups)

        started = time.process_time()
        metrics, counts = zip(*map(timed, range(2, steps + 2)), strict=True)
        cpu_seconds = (time.process_time() - started) / steps
        # Counting takes time and memory, so it gets a step of its own, last. vLLM's CUDA graphs hide their products.
        counter = FlopCounterMode(display=False, custom_mapping=_UNCOUNTED)
        if flops and work.engine == "builtin":
            with counter:
                stepper.step(steps + 2)
    phases = [name for name in metrics[0] if name.startswith("time/") and name != "time/step"]
    return {
        "seconds": [line["time/step"] for line in metrics],
        "cpu_seconds": cpu_seconds,
        "peaks_gb": [line["memory/peak_gb"] for line in metrics],
        "peak_gb": metrics[-1]["memory/peak_gb"],
        "phases": {name.removeprefix("time/"): sum(line[name] for line in metrics) / steps for name in phases},
        "counts": counts[-1],
        "flops": counter.get_total_flops(),
        "trained": sum(weight.numel() for weight in context.models.root.parameters() if weight.requires_grad),
    }
