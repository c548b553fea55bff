"""What the stand-in's process is asked to do. It imports these functions by name."""

import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import swiftrl
from swiftrl.api.setup import assemble
from swiftrl.config.sections.hardware import LaunchSettings
from swiftrl.distributed.devices import default_device
from swiftrl.distributed.launch.join import join
from swiftrl.messages import log
from swiftrl.models.kernels.gated_mlp import GatedMlp
from swiftrl.models.kernels.rms_norm import normalise
from swiftrl.rollout.interface import SamplingOptions
from tests.rollout.scripted import varied_episodes
from tests.standin import graphs, operators
from tests.training import settings, train


class _SignalAfterTheFirstStep(swiftrl.Callback):
    def on_step(self, step, metrics):
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def train_whole(folder, values):
    """How often each operator ran on the device."""
    train(folder, values)
    return operators.calls


def train_until_stopped(folder, values):
    swiftrl.register_callback(_SignalAfterTheFirstStep())
    with pytest.raises(SystemExit) as stopped:
        train(folder, values)
    assert stopped.value.code == 128 + signal.SIGTERM


def resume_and_evaluate(folder, values):
    return swiftrl.evaluate(train(folder, values))


def message_after(fault, folder, values):
    with fault(), pytest.raises(RuntimeError) as caught:
        train(folder, values)
    return str(caught.value)


def waits_in_the_second_step(folder, values):
    totals = []

    class Count(swiftrl.Callback):
        def on_step(self, step, metrics):
            totals.append(operators.waits.copy())

    swiftrl.register_callback(Count())
    train(folder, values)
    return totals[1] - totals[0]


def sample_episodes(values):
    """The groups, their banned ids, and the waits that a rollout with long episodes has over one with short ones."""
    with assemble(settings(values), join(LaunchSettings()), train=True) as (context, _):
        groups, waits = context.draw(2), []
        for tokens in (1, 16):
            before = operators.waits.copy()
            sampling, episodes = SamplingOptions(3, tokens, (0,)), varied_episodes(context.encoder, groups)
            sampled = context.rollouts.engine.sample(groups, sampling, episodes)
            waits.append(operators.waits - before)
    groups = [replace(group, responses=responses) for group, responses in zip(groups, sampled, strict=True)]
    return groups, context.encoder.banned_ids, waits[1] - waits[0]


def sample_twice(values, fault=nullcontext):
    """For 9 and for 15 tokens: the sampled groups, the waits, the graphs replayed, and the warnings so far."""
    with assemble(settings(values), join(LaunchSettings()), train=True) as (context, _), fault():
        rollouts, groups, found = context.rollouts, context.draw(2), []
        with mock.patch.object(log, "warning") as warning:
            # The first proves the graph.
            for tokens in (4, 9, 15):
                before, replays = operators.waits.copy(), len(graphs.replays)
                sampled = rollouts.sample(groups, replace(rollouts.sampling, max_new_tokens=tokens, ignore_eos=True))
                said = [call.args[0] % call.args[1:] for call in warning.call_args_list]
                found.append((sampled, operators.waits - before, len(graphs.replays) - replays, said))
    return found[1:]


def dtype_of_a_16_bit_norm():
    norm = LlamaRMSNorm(8).to(device := default_device(), torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        return normalise(norm, norm.weight[None]).dtype


def _after_each_mlp(change):
    forward = GatedMlp.forward
    return mock.patch.object(GatedMlp, "forward", lambda mlp, states: change(forward(mlp, states)))


def a_layer_that_waits():
    return _after_each_mlp(lambda output: output * bool(output.isfinite().all()))


def a_layer_that_the_host_steers():
    calls = count()
    return _after_each_mlp(lambda output: output * next(calls))


def advantages_on_the_host():
    per_token = swiftrl.Trainer.per_token
    return mock.patch.object(swiftrl.Trainer, "per_token", lambda *arguments: per_token(*arguments).cpu())


def buffers_on_the_host():
    return mock.patch("torch.nn.Module.buffers", return_value=[])
