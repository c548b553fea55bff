import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from swiftrl.models.kernels.gated_mlp import GatedMlp
from swiftrl.models.kernels.tuning import tune
from swiftrl.models.load.load_model import vision_modules
from tests import plain
from tests.training import assert_close

CPU = torch.device("cpu")


def tuned(module):
    module = copy.deepcopy(module)
    tune(module, [], CPU, torch.float32)
    return module


@pytest.mark.parametrize(("shape", "transposed"), [((5, 16), False), ((1, 7, 3, 16), False), ((1, 7, 3, 16), True)])
@pytest.mark.parametrize("trained", [False, True])
def test_the_norm_and_its_gradients_are_llamas(shape, transposed, trained):
    torch.manual_seed(0)
    own = LlamaRMSNorm(16, eps=0.1).requires_grad_(trained)
    own.weight.data.normal_()
    leaf, weights = (torch.randn(shape) + 1).requires_grad_(), torch.randn(shape)

    def results(norm):
        output = norm(leaf.transpose(1, 2) if transposed else leaf)
        leaves = [leaf, norm.weight][: 1 + trained]
        return output, *torch.autograd.grad((output * weights.reshape(output.shape)).sum(), leaves)

    ours = tuned(own)
    assert "forward" in vars(ours)
    assert_close(results(ours), results(own))


@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("states", [torch.float32, torch.bfloat16])
def test_the_norm_keeps_llamas_dtype(weight, states):
    own, given = LlamaRMSNorm(8).to(weight), torch.arange(8).to(states)
    torch.testing.assert_close(tuned(own)(given), own(given), rtol=2**-7, atol=0)


@pytest.mark.parametrize("kind", [Gemma2RMSNorm, Olmo2RMSNorm])
def test_a_norm_with_other_code_is_left_alone(kind):
    assert "forward" not in vars(tuned(kind(8)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def test_a_qwen_tower_has_no_convolution_and_one_call_a_layer_for_equal_windows(tiny, monkeypatch):
    monkeypatch.setattr("swiftrl.models.kernels.tuning.is_gpu", lambda _: True)
    own = plain.load(tiny("qwen2_5_vl"))
    ours = copy.deepcopy(own)
    tune(ours.get_decoder(), vision_modules(ours), CPU, torch.float32)
    config, grids = own.config.vision_config, torch.tensor([[1, 16, 12]])
    torch.manual_seed(0)
    pixels = torch.randn(16 * 12, 3 * config.temporal_patch_size * config.patch_size**2)

    def results(model):
        features = torch.cat(model.base_model.get_image_features(pixels, grids, return_dict=True).pooler_output)
        return features, *torch.autograd.grad(features.sin().mean(), list(model.base_model.visual.parameters()))

    with Operators() as seen:
        found = results(ours)
    assert_close(found, results(own))
    assert not any("convolution" in name for name in seen.names)
    assert seen.names.count("aten._scaled_dot_product_flash_attention_for_cpu.default") == config.depth
    assert all(isinstance(block.mlp, GatedMlp) for block in ours.base_model.visual.blocks)
