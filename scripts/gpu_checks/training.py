"""The cases that run `swiftrl train`. Each returns its figures, or raises."""

import math
import string
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

from gpu_checks.bench import PLUGIN, Bench, Overrides, Skipped, require

Steps = list[dict[str, float]]

STEPS = 3
FLOAT32_TOLERANCE = 1e-3
GAP_TOLERANCE = 0.1
# A policy this far from the one that vLLM started with would give a gap of over twice the tolerance.
MOVED_KL = 0.1
# What vLLM is given, and what CUDA, NCCL and the tiny trainer may hold while it sleeps.
VLLM_GB, ASLEEP_GB = 8, 6
MFU_GOAL = 0.4
# The paper's updates of 128 prompts, on 8 GPUs. With fewer, the optimizer and the collectives would take most of one.
PROMPTS_A_GPU = 16
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}


def strategy(bench: Bench, name: str) -> str:
    steps = bench.train(name, _in_float32(bench, name, bench.processes), **NO_TF32)
    return f"{bench.processes} process(es) differ from 1 by {_difference_from_one_process(bench, steps):.1e}"


def context(bench: Bench) -> str:
    """Both members get the small model's one key head."""
    if bench.processes % 2:
        raise Skipped("it needs an even number of processes")
    differences = {}
    for name in ("ddp", "zero3", "fsdp2") if find_spec("deepspeed") else ("ddp", "fsdp2"):
        settings = _in_float32(bench, name, bench.processes) | {"launch.context_parallel": 2}
        differences[name] = _difference_from_one_process(bench, bench.train(f"context-{name}", settings, **NO_TF32))
    # Only bfloat16 takes the variable-length kernel, which the sampler's log-probs then check.
    settings |= {"model.dtype": "bfloat16", "model.gradient_checkpointing": True, "rollout.top_p": 1.0}
    gap = _sound(bench.train("context-bfloat16", settings), STEPS, GAP_TOLERANCE)
    figures = ", ".join(f"{name} {difference:.1e}" for name, difference in differences.items())
    return f"differs from 1 process by: {figures}; gap {gap:.1e} in bfloat16"


def resume(bench: Bench, staleness: int = 0) -> str:
    name, run = "zero3" if find_spec("deepspeed") else "fsdp2", "staleness" if staleness else "resume"
    settings = _in_float32(bench, name, bench.processes) | {"rollout.staleness": staleness}
    before = bench.train(run, settings, ends_with="Stopped.", GPU_CHECK_SIGNAL_AT="1", **NO_TF32)
    require(len(before) == 1, f"a signal after step 1 stopped the run after step {len(before)}")
    steps = bench.train(run, settings, **NO_TF32)
    # A step that was made again would have other times.
    require(steps[:1] == before, "the run started again instead of resuming")
    difference = _difference_from_one_process(bench, steps, staleness)
    return f"{name}, stopped by SIGTERM and resumed, differs from an unbroken run by {difference:.1e}"


def tensor(bench: Bench) -> str:
    if bench.processes % 2:
        raise Skipped("it needs an even number of processes")
    job = {"model.path": bench.model("split"), "rollout.top_k": 50}
    settings = _in_float32(bench, "fsdp2", bench.processes) | job | {"launch.tensor_parallel": 2}
    steps = bench.train("tensor", settings, **NO_TF32)
    _sound(steps, STEPS, FLOAT32_TOLERANCE)
    difference = _difference(steps, bench.train("tensor-alone", _in_float32(bench, "ddp", 1) | job, **NO_TF32))
    # The sampler runs whole weights, so its log-probs check the sums over the shards.
    settings |= {"model.dtype": "bfloat16", "model.gradient_checkpointing": True, "rollout.top_p": 1.0}
    gap = _sound(bench.train("tensor-bfloat16", settings), STEPS, GAP_TOLERANCE)
    return f"differs from 1 process by {difference:.1e}; gap {gap:.1e} in bfloat16"


def vllm(bench: Bench) -> str:
    name, used = "zero3" if find_spec("deepspeed") else "fsdp2", Path(bench.work, "used-gb")
    engine = _with_vllm(bench)
    # Under top-p the gap forgives a difference of up to -ln(top_p).
    settings = _recipe(bench, name, large=False) | engine | {"optim.lr": 3e-3, "rollout.top_p": 1.0}
    if bench.gpu_gb:
        settings["rollout.vllm.gpu_memory_utilization"] = round(VLLM_GB / bench.gpu_gb, 3)
    steps = bench.train("vllm", settings, GPU_CHECK_USED_GB_FILE=str(used))
    gap, moved = _sound(steps, STEPS, GAP_TOLERANCE if bench.gpu_gb else FLOAT32_TOLERANCE), steps[-1]["kl/ref"]
    require(moved > MOVED_KL, f"kl/ref is only {moved:.1e}, so a missed weight sync would not show")
    figures = f"{name}, gap {gap:.1e} after the policy moved by kl/ref {moved:.2f}"
    if not bench.gpu_gb:
        return f"{figures}; vLLM does not sleep on a CPU"
    asleep = float(used.read_text())
    text = f"{asleep:.1f} GiB of the GPU are in use while a vLLM of {VLLM_GB} GiB sleeps"
    require(asleep < ASLEEP_GB, f"{text}: it kept its memory, or another program holds some")
    return f"{figures}; {text}"


def episodes(bench: Bench, with_vllm: bool = False) -> str:
    """A random model calls no tool, so its turns end at a letter, and an interaction answers them."""
    settings = _recipe(bench, "fsdp2", large=False) | (_with_vllm(bench) if with_vllm else {})
    settings |= {"environment.interaction": f"{PLUGIN}:show", "environment.max_turns": 3, "rollout.top_p": 1.0}
    settings |= {"rollout.stop": list(string.ascii_letters), "rollout.max_new_tokens": 24}
    if with_vllm and bench.gpu_gb:
        settings["rollout.vllm.gpu_memory_utilization"] = round(VLLM_GB / bench.gpu_gb, 3)
    steps = bench.train("vllm-episodes" if with_vllm else "episodes", settings)
    gap = _sound(steps, STEPS, GAP_TOLERANCE if bench.gpu_gb else FLOAT32_TOLERANCE)
    turns = min(step["episode/turns"] for step in steps)
    require(turns > 1 and not any(step["tools/errors"] for step in steps), "the turns were not answered")
    return f"fsdp2, gap {gap:.1e} over at least {turns:.1f} turns an episode"


def trainer(bench: Bench, name: str, lora: bool = True, quantize: str | None = None) -> str:
    if quantize and not find_spec("bitsandbytes"):
        raise Skipped("bitsandbytes is not installed")
    settings = bench.inputs(large=True) | {"trainer.name": name, "train.prompts_per_step": 2, "launch.processes": 1}
    # AdamW's moments for all weights would not fit one GPU beside the reference.
    settings |= {"model.lora.r": 16} if lora else {"optim.name": "sgd"}
    settings |= {"model.dtype": "bfloat16", "model.gradient_checkpointing": True, "train.steps": 2}
    if name not in ("dpo", "rm", "sft"):
        settings |= {"rollout.group_size": 5, "rollout.max_new_tokens": 12 if bench.small else 64, "rollout.top_k": 50}
        settings |= {"trainer.kl_coef": 0.01, "rewards.spread.weight": 1.0}
    if name == "sft":
        settings["data.train"] = settings["data.train"].with_name("conversations.jsonl")
    label, run = ("LoRA", name) if lora else ("all weights, SGD", f"{name}-full")
    if quantize:
        label, run, settings["model.quantize"] = f"LoRA on {quantize}", f"{name}-{quantize}", quantize
    figures = _measure(bench, run, settings, bench.estimate(settings))
    return f"{label}: {figures}"


def memory(bench: Bench, name: str, with_vllm: bool = False) -> str:
    engine = _with_vllm(bench) if with_vllm else {}
    settings = _recipe(bench, name, large=True) | engine | {"model.dtype": "bfloat16", "train.steps": 2}
    label, settings, estimate = _fitted(bench, settings)
    figures = _measure(bench, f"{'vllm' if with_vllm else name}-memory", settings, estimate)
    caveat = "; the peak counts vLLM's share also while it sleeps" if with_vllm and bench.gpu_gb else ""
    return f"{label}: {figures}{caveat}"


def throughput(bench: Bench) -> str:
    """Of the second step, since the first warms up."""
    each = 2 if bench.small else PROMPTS_A_GPU
    settings = _recipe(bench, "fsdp2", large=True) | bench.inputs(True, each) | {"model.dtype": "bfloat16"}
    settings |= dict.fromkeys(["train.prompts_per_step", "train.prompts_per_update"], each * bench.processes)
    settings |= {"train.steps": 2} | (_with_vllm(bench) if bench.gpu_gb and find_spec("vllm") else {})
    label, settings, estimate = _fitted(bench, settings)
    last = _two_steps(bench, "throughput", settings, estimate)[-1]
    mfu = f"{last['throughput/mfu']:.1%}" if "throughput/mfu" in last else "unknown on this device"
    return (
        f"{label}; rollout.engine={settings['rollout.engine']}: "
        f"{last['throughput/tokens_per_second_per_device']:,.0f} tokens a second a device, "
        f"MFU {mfu} (goal: {MFU_GOAL:.0%} on H100s); step {last['time/step']:.2f} s, update {last['time/update']:.2f} s"
    )


def _fitted(bench: Bench, settings: Overrides) -> tuple[str, Overrides, dict]:
    """What is trained, the settings for it, and their estimate."""
    estimate = bench.estimate(settings)
    # A run that barely fits may fail by fragmentation, which would say nothing about the strategy.
    if estimate["memory_gb"] <= 0.9 * estimate["capacity_gb"]:
        return "all weights", settings, estimate
    settings = settings | {"model.lora.r": 16}
    return f"LoRA, as all weights would take {estimate['memory_gb']:.0f} GiB", settings, bench.estimate(settings)


def _recipe(bench: Bench, name: str, large: bool) -> Overrides:
    """The paper's, with two groups a process and an update for each."""
    if name == "zero3" and not find_spec("deepspeed"):
        raise Skipped("DeepSpeed is not installed")
    settings = {"recipe": "papo_qwen_vl", "requires": None, "data.eval": None, **bench.inputs(large)}
    settings |= {"launch.strategy": name, "launch.processes": bench.processes, "rollout.engine": "builtin"}
    settings |= {"train.prompts_per_step": 2 * bench.processes, "train.prompts_per_update": bench.processes}
    settings |= {"train.steps": STEPS, "rewards.spread.weight": 1.0, "rollout.max_new_tokens": 400}
    if bench.small or not large:
        settings |= {"data.min_pixels": 56**2, "data.max_pixels": 112**2, "data.max_prompt_tokens": 512}
        settings["rollout.max_new_tokens"] = 12
    return settings


def _with_vllm(bench: Bench) -> Overrides:
    if not find_spec("vllm"):
        raise Skipped("vLLM is not installed")
    if bench.gpu_gb:
        return {"rollout.engine": "vllm"}
    if not any("cpu" in name for name in packages_distributions().get("vllm", ())):
        raise Skipped("this build of vLLM needs a GPU")
    return {"rollout.engine": "vllm", "rollout.vllm.engine_args.enforce_eager": True}


def _in_float32(bench: Bench, name: str, processes: int) -> Overrides:
    """Where rounding is too small to change which tokens are drawn, two runs can be compared step by step."""
    # With its usual epsilon, Adam would turn the rounding in a gradient near zero into a whole step.
    optimizer = {"optim.lr": 1e-3, "optim.eps": 1e-4}
    return _recipe(bench, name, large=False) | optimizer | {"model.dtype": "float32", "launch.processes": processes}


def _difference_from_one_process(bench: Bench, steps: Steps, staleness: int = 0) -> float:
    _sound(steps, STEPS, FLOAT32_TOLERANCE)
    # Once a case has finished this run, the command returns at once.
    settings = _in_float32(bench, "ddp", 1) | {"rollout.staleness": staleness}
    alone = bench.train("one-process" + "-stale" * bool(staleness), settings, **NO_TF32)
    return _difference(steps, alone)


def _difference(steps: Steps, alone: Steps) -> float:
    differences = []
    for step, expected in zip(steps, alone, strict=True):
        for name in ("grad_norm", "entropy", "kl/ref"):
            differences.append(abs(step[name] / expected[name] - 1))
            text = f"step {step['step']}: {name} is {step[name]:.6g}, and {expected[name]:.6g} on one process"
            require(differences[-1] < FLOAT32_TOLERANCE, text)
    return max(differences)


def _two_steps(bench: Bench, name: str, settings: Overrides, estimate: dict) -> Steps:
    if not estimate["fits"]:
        raise Skipped(f"it would take {estimate['memory_gb']:.0f} GiB of {estimate['capacity_gb']:.0f}")
    # A checkpoint of all the large model's weights would take 45 GB of disk.
    steps = bench.train(name, settings, ends_with="gpu_check ends this run", GPU_CHECK_END_AT="2")
    _sound(steps, 2, GAP_TOLERANCE)
    return steps


def _measure(bench: Bench, name: str, settings: Overrides, estimate: dict) -> str:
    steps = _two_steps(bench, name, settings, estimate)
    gap, last = _sound(steps, 2, GAP_TOLERANCE), steps[-1]
    return (
        f"estimate {estimate['memory_gb']:.1f} GiB, peak {last['memory/peak_gb']:.1f}; step {last['time/step']:.2f} s, "
        f"loss {last['loss']:.4f}, grad_norm {last['grad_norm']:.3g}" + f", gap {gap:.1e}" * (gap > 0)
    )


def _sound(steps: Steps, count: int, gap_tolerance: float) -> float:
    """The largest gap between the sampler's log-probs and the trainer's."""
    require(len(steps) == count, f"the run made {len(steps)} steps of {count}")
    gaps = [s["rollout/logprob_gap"] if "time/rollout" in s and not s.get("rollout/staleness") else 0.0 for s in steps]
    for step, gap in zip(steps, gaps, strict=True):
        finite = math.isfinite(step["loss"]) and 0 < step["grad_norm"] < math.inf
        figures = ", ".join(f"{name} {step[name]}" for name in ("step", "loss", "grad_norm", "updates/skipped"))
        require(finite and not step["updates/skipped"], figures)
        require(gap < gap_tolerance, f"step {step['step']}: rollout/logprob_gap is {gap:.2g}, over {gap_tolerance}")
    return max(gaps)
