from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen
from transformers import AutoModelForImageTextToText

from swiftrl.models.kernels import vision_attention
from tests.models.forward.test_attention import masked_attention
from tests.training import assert_close

CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the GPU's kernel, and notes how many windows each call had."""
    seen = []

    def flash_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
        assert cu_seq_q.dtype == torch.int32
        assert torch.equal(cu_seq_q, cu_seq_k)
        assert max_q == max_k == cu_seq_q.diff().max()
        seen.append(len(cu_seq_q) - 1)
        (left, right), scale, outputs = window_size, scale or query.shape[-1] ** -0.5, []
        for a, b in pairwise(cu_seq_q.tolist()):
            visible = torch.ones(b - a, b - a, dtype=torch.bool).tril(right).triu(-left)
            outputs.append(masked_attention(query[a:b], key[a:b], value[a:b], visible, scale))
        return torch.cat(outputs)

    monkeypatch.setattr(varlen, "varlen_attn", flash_attention)
    return seen


@pytest.fixture(autouse=True)
def fresh_probe(monkeypatch):
    monkeypatch.setattr(vision_attention, "may_have_flash_attention", lambda *_: True)
    yield
    vision_attention.window_kernel_agrees.cache_clear()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("flash", [True, False])
def test_a_tower_joins_its_windows_and_gives_the_same_features(tiny, calls, monkeypatch, family, flash):
    monkeypatch.setattr(vision_attention, "may_have_flash_attention", lambda *_: flash)
    model = AutoModelForImageTextToText.from_pretrained(tiny(family), dtype=torch.float32)
    config, grids = model.config.vision_config, torch.tensor([[1, 18, 12], [1, 4, 6]])
    torch.manual_seed(0)
    pixels = torch.randn(240, 3 * config.temporal_patch_size * config.patch_size**2, requires_grad=True)

    def features_and_gradient():
        features = torch.cat(model.base_model.get_image_features(pixels, grids, return_dict=True).pooler_output)
        return features, *torch.autograd.grad(features.sin().sum(), pixels)

    expected = features_and_gradient()
    vision_attention.join_windows(config, config.hidden_size // config.num_heads, CPU, torch.float32)
    calls.clear()
    assert_close(features_and_gradient(), expected)
    assert len(calls) == config.depth * flash
    assert all(windows >= len(grids) for windows in calls)


def test_a_tower_keeps_sdpa_where_the_kernel_is_missing_or_wrong(tiny, monkeypatch):
    config = AutoModelForImageTextToText.from_pretrained(tiny("qwen2_5_vl")).config.vision_config
    vision_attention.join_windows(config, config.hidden_size // config.num_heads, CPU, torch.float32)
    vision_attention.window_kernel_agrees.cache_clear()
    monkeypatch.setattr(varlen, "varlen_attn", lambda query, key, value, *_, **__: query + key + value)
    vision_attention.join_windows(config, config.hidden_size // config.num_heads, CPU, torch.float32)
    assert config._attn_implementation == vision_attention.BATCHED


def test_a_tower_with_fewer_key_heads_goes_by_sdpa(calls):
    vision_attention.join_windows(config := SimpleNamespace(num_heads=4, num_key_value_heads=2), 8, CPU, torch.float32)
    assert config._attn_implementation == vision_attention.BATCHED
    torch.manual_seed(0)
    states, window = [torch.randn(7, heads, 8) for heads in (4, 2, 2)], torch.tensor([0, 0, 0, 1, 1, 1, 2])
    found = vision_attention.attend_batched(*states, torch.tensor([0, 3, 6, 7]), 3, 0.3)
    assert_close(found, masked_attention(*states, window[:, None] == window, 0.3))
