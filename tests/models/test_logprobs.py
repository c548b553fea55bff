import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from trl.kernels import ChunkedLogProbFunction

from swiftrl.distributed import devices
from swiftrl.groups.sampling_mask import SamplingMask
from swiftrl.models.logprobs import Distribution, OutputLayer
from tests.training import assert_close

TOKENS, HIDDEN, VOCABULARY = 11, 8, 37
DISTRIBUTIONS = [
    Distribution(),
    Distribution(temperature=0.7, banned=(0, 36)),
    Distribution(temperature=1.3, scale=0.5, softcap=2.0),
]


def score_logits(logits, target, distribution=DISTRIBUTIONS[0], support=None):
    """The scores of one token whose logits are given, and those logits as a leaf."""
    states = torch.tensor([logits], requires_grad=True)
    mask = support and SamplingMask.from_rows([support])
    return OutputLayer(nn.Parameter(torch.eye(len(logits))))(states, torch.tensor([target]), distribution, mask), states


def test_a_support_gives_the_worked_example():
    scores, logits = score_logits([2.0, 1, 0, -1], 0, support=[0, 2])
    found = [scores.support_logprobs.item(), scores.logprobs.item(), scores.entropy.item()]
    assert found == pytest.approx([-0.126928, -0.440190, 0.947537], abs=1e-6)
    gradient = torch.autograd.grad(scores.support_logprobs, logits)[0][0]
    assert gradient.tolist() == pytest.approx([0.119203, 0, -0.119203, 0], abs=1e-6)


def test_a_support_of_one_token_has_no_log_prob_and_no_gradient():
    scores, logits = score_logits([2.0, 1, 0, -1], 2, support=[2])
    assert scores.support_logprobs.item() == 0
    assert not torch.autograd.grad(scores.support_logprobs, logits)[0].any()


def test_a_support_that_has_become_very_unlikely_is_still_normalised():
    scores, logits = score_logits([200.0, 0, 0, -1], 1, support=[1, 2])
    assert scores.support_logprobs.item() == pytest.approx(-math.log(2), abs=1e-4)
    assert_close(torch.autograd.grad(scores.support_logprobs, logits)[0], torch.tensor([[0, 0.5, -0.5, 0]]))


def test_a_banned_token_takes_no_probability():
    scores, logits = score_logits([1.0] * 4, 0, Distribution(banned=(3,)))
    assert [scores.logprobs.item(), scores.entropy.item()] == pytest.approx([-math.log(3), math.log(3)], abs=1e-6)
    assert_close(torch.autograd.grad(scores.logprobs, logits)[0], torch.tensor([[2 / 3, -1 / 3, -1 / 3, 0]]))


def test_temperature_divides_the_logits():
    scores, _ = score_logits([0, math.log(2)], 1, Distribution(temperature=0.5))
    assert scores.logprobs.item() == pytest.approx(math.log(0.8), abs=1e-6)


@pytest.fixture
def problem():
    torch.manual_seed(0)
    layer = OutputLayer(nn.Parameter(torch.randn(VOCABULARY, HIDDEN) / 2), nn.Parameter(torch.randn(VOCABULARY)))
    rows = [(1 + torch.randperm(VOCABULARY - 2))[: 1 + 3 * row] for row in range(TOKENS)]
    states, targets = torch.randn(TOKENS, HIDDEN, requires_grad=True), torch.stack([row[-1] for row in rows])
    return layer, states, targets, rows


@pytest.mark.parametrize("chunk", [1, 4, TOKENS])
@pytest.mark.parametrize("with_support", [False, True])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("frozen", [False, True])
def test_chunks_equal_ordinary_autograd(problem, frozen, distribution, with_support, chunk, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", replace(devices.CPU_SIZES, logits_chunk=chunk * VOCABULARY))
    layer, states, targets, rows = problem
    layer.requires_grad_(not frozen)
    support = SamplingMask.from_rows(rows) if with_support else None
    found = layer(states, targets, distribution, support, likeliest=True)

    raw = (states @ layer.weight.T + layer.bias) * distribution.scale
    if distribution.softcap:
        raw = distribution.softcap * torch.tanh(raw / distribution.softcap)
    logits = (raw / distribution.temperature).index_fill(1, torch.tensor(distribution.banned).long(), -torch.inf)
    inside = logits.masked_fill(~support.dense(0, VOCABULARY), -torch.inf) if with_support else logits
    expected = [-nn.functional.cross_entropy(each, targets, reduction="none") for each in (logits, inside)]
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    assert_close(list(found[:5]), [*expected, entropy, raw.mean(-1), (logits.argmax(-1) == targets).float()])

    leaves, weights = [states, layer.weight, layer.bias][: 1 if frozen else 3], list(torch.randn(2, TOKENS))
    assert_close(torch.autograd.grad(found[:2], leaves, weights), torch.autograd.grad(expected, leaves, weights))


@pytest.mark.parametrize("with_support", [False, True])
def test_chunks_equal_trls_kernel(problem, with_support, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", replace(devices.CPU_SIZES, logits_chunk=4 * VOCABULARY))
    (layer, states, targets, rows), distribution = problem, DISTRIBUTIONS[2]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1) if with_support else None
    leaves, weights = [states, layer.weight, layer.bias], torch.randn(TOKENS)
    options = (distribution.temperature, 16, distribution.softcap, distribution.scale, ("entropy",), padded)
    expected, entropy, *_ = ChunkedLogProbFunction.apply(*leaves, targets, *options)
    found = layer(states, targets, distribution, SamplingMask.from_rows(rows) if with_support else None)
    assert_close([found.support_logprobs, found.entropy], [expected, entropy])
    assert_close(*(torch.autograd.grad(each, leaves, weights) for each in (found.support_logprobs, expected)))


def test_a_frozen_layer_makes_each_logit_once(problem, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", replace(devices.CPU_SIZES, logits_chunk=4 * VOCABULARY))
    layer, states, targets, _ = problem
    with FlopCounterMode(display=False) as counter:
        layer.requires_grad_(False)(states, targets, Distribution()).logprobs.sum().backward()
    assert counter.get_total_flops() == 2 * (2 * TOKENS * HIDDEN * VOCABULARY)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_all_logits_never_exist_at_once():
    torch.manual_seed(0)
    layer, states = OutputLayer(nn.Parameter(torch.randn(150_000, 4))), torch.randn(256, 4, requires_grad=True)
    targets = torch.randint(150_000, (256,))
    with LargestTensor() as largest:
        scores = layer(states, targets, Distribution())
        scores.logprobs.sum().backward()
    assert 150_000 < largest.elements <= 2**24 < 256 * 150_000
    expected = (states[::50] @ layer.weight.T).log_softmax(-1).gather(1, targets[::50, None])[:, 0]
    assert_close(scores.logprobs[::50], expected)
