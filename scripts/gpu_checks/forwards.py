"""The cases that look inside the model: the attention kernels, the shared-prefix forward, and the sampler's graphs."""

import gc
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from gpu_checks.bench import Bench, Skipped, require
from swiftrl.api.setup import assemble
from swiftrl.config.compose.composer import compose
from swiftrl.distributed import devices
from swiftrl.distributed.launch.join import join
from swiftrl.groups import Response
from swiftrl.models.forward.attention.variable_length import variable_length_agrees
from swiftrl.models.kernels import vision_attention
from swiftrl.rollout.interface import SamplingOptions

PROMPTS, RESPONSES = 2, 5
FLOAT32_TOLERANCE = 1e-3
VISION_HEAD_SIZE = 80


def kernels(bench: Bench) -> str:
    device, dtype = devices.default_device(), torch.bfloat16
    if not devices.may_have_flash_attention(device, dtype):
        raise Skipped("variable-length attention needs a GPU")
    agree = {
        "language model": variable_length_agrees(device, dtype, 64, None),
        "sliding windows": variable_length_agrees(device, dtype, 256, 3),
        "vision tower": vision_attention.window_kernel_agrees(device, dtype, VISION_HEAD_SIZE),
    }
    slow = " and the ".join(name for name, agrees in agree.items() if not agrees)
    require(not slow, f"variable-length attention is absent or wrong for the {slow}; training uses SDPA, more slowly")
    return "variable-length attention equals SDPA, with gradients, for the language model and the vision tower"


def forwards(bench: Bench) -> str:
    if bench.gpu_gb:
        # By default float32 convolutions may round to TF32, whose error is as large as the tolerance.
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    logprobs, gradient, usage = _forward_and_backward(bench, False, "float32")
    usages = [usage]

    def errors(shared: bool, dtype: str) -> tuple[float, float]:
        own_logprobs, own_gradient, usage = _forward_and_backward(bench, shared, dtype)
        usages.append(usage)
        return float((own_logprobs - logprobs).abs().mean()), float((own_gradient - gradient).norm() / gradient.norm())

    exact = errors(True, "float32")
    text = f"mean log-prob error {exact[0]:.1e} and relative gradient error {exact[1]:.1e} in float32"
    require(all(error < FLOAT32_TOLERANCE for error in exact), text)
    rows, shared = errors(False, "bfloat16"), errors(True, "bfloat16")
    figures = []
    for index, name in enumerate(("mean log-prob error", "relative gradient error")):
        text = f"{name} {exact[index]:.1e} in float32, {shared[index]:.1e} in bfloat16 (row by row {rows[index]:.1e})"
        # Two bfloat16 passes never agree closely, so each is held against the float32 one.
        require(shared[index] < 2 * rows[index], text)
        figures.append(text)
    return "; ".join(figures + usages)


def graphs(bench: Bench) -> str:
    if not devices.has_gpu():
        raise Skipped("CUDA graphs need a GPU")
    with _assembled(bench, True, "bfloat16") as (context, trainer):
        groups, sampler, figures = context.draw(PROMPTS), context.rollouts.engine, []
        # Past the cache's first growth, which has the graph recorded anew.
        sampling = SamplingOptions(RESPONSES, 20 if bench.small else 400, (0,), ignore_eos=True)
        sampler.sample(groups, replace(sampling, max_new_tokens=4))
        require(sampler.graph.usable, "the sampler went on without CUDA graphs; the log says why")
        for graph in (sampler.graph, None):
            sampler.graph, start = graph, time.perf_counter()
            sampled = sampler.sample(groups, sampling)
            milliseconds = 1000 * (time.perf_counter() - start) / sampling.max_new_tokens
            whole = [replace(group, responses=own) for group, own in zip(groups, sampled, strict=True)]
            scored = torch.cat([output.logprobs for output in context.infer(whole, trainer.request)])
            figures.append((milliseconds, float(trainer.sampler_difference(whole, scored).abs().mean())))
    (fast, gap), (slow, plain_gap) = figures
    text = f"{fast:.1f} ms a token with graphs and {slow:.1f} without; log-prob gaps {gap:.1e} and {plain_gap:.1e}"
    require(gap < 2 * plain_gap, text)
    return text


def _assembled(bench: Bench, shared: bool, dtype: str) -> AbstractContextManager[Any]:
    inputs = bench.inputs(large=True)
    values = {key: str(inputs[key]) for key in ("model.path", "data.train")} | {
        "model.dtype": dtype,
        "model.lora.r": 16,
        "model.shared_prefix": shared,
        "model.gradient_checkpointing": True,
        "trainer.name": "grpo",
        "rewards.format.weight": 1.0,
        "train.prompts_per_step": PROMPTS,
        "launch.processes": 1,
    }
    settings = compose([], values).settings
    return assemble(settings, join(settings.launch), train=True)


def _forward_and_backward(bench: Bench, shared: bool, dtype: str) -> tuple[torch.Tensor, torch.Tensor, str]:
    """The log-probs of fixed responses, the gradient of their mean, and what the second of two passes took."""
    device = devices.default_device()
    gc.collect()
    devices.release_cache(device)
    devices.reset_peak(device)
    with _assembled(bench, shared, dtype) as (context, trainer):
        generator, models = torch.Generator().manual_seed(0), context.models
        weights = [weight for weight in models.root.parameters() if weight.requires_grad]
        for weight in weights:
            weight.data.copy_(0.01 * torch.randn(weight.shape, generator=generator))
        # Unequal lengths, and ids that are plain bytes.
        lengths = [(12 if bench.small else 400) - index for index in range(RESPONSES)]
        responses = tuple(Response(torch.randint(32, 127, (length,), generator=generator)) for length in lengths)
        groups = [replace(group, responses=responses) for group in context.feed.draw(PROMPTS)]
        for _ in range(2):
            models.root.zero_grad()
            start = time.perf_counter()
            output, _ = models.passes.run(groups, None, trainer.request)
            output.logprobs.mean().backward()
            gradient = torch.cat([weight.grad.flatten() for weight in weights]).cpu()
            seconds = time.perf_counter() - start
    # A CPU's peak is the whole process's, and cannot be reset.
    peak = f", {devices.peak_bytes(device) / devices.GB:.1f} GiB" * devices.is_gpu(device)
    usage = f"{'shared prefix' if shared else 'row by row'} in {dtype} {seconds:.2f} s{peak}"
    print(f"{PROMPTS} prompts of {len(groups[0].prompt)} tokens x {RESPONSES} responses of {lengths[0]}: {usage}")
    return output.logprobs.detach().cpu(), gradient, usage
