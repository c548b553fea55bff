"""The count of an update's operations, against torch's own counter and against masks that are spelled out."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from swiftrl.distributed import devices
from swiftrl.engine.step import Stepper
from swiftrl.models.flops import BackboneFlops, UpdateFlops, _query_widths
from tests.training import (
    LORA,
    UNSHARED,
    assembled,
    conversation_rows,
    overrides,
    pair_rows,
    prompt_rows,
    ranked_rows,
    take_steps,
    write_rows,
)

aten, slow = torch.ops.aten, pytest.mark.slow
ROWS = {"dpo": pair_rows, "rm": ranked_rows, "sft": conversation_rows}
FORMULAS = {
    aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
    aten._grouped_mm: lambda left, right, *_, **__: 2 * math.prod(left) * right[-1],
    aten._scaled_dot_product_flash_attention_for_cpu: lambda query, key, *_, **__: 4 * math.prod(query) * key[2],
    # torch's formula leaves out the groups of a depthwise convolution.
    aten.convolution_backward: lambda output, _, weight, *rest, **__: (
        2 * math.prod(output) * math.prod(weight[1:]) * sum(rest[-1][:2])
    ),
}
WITH_WEIGHTS = (aten.mm, aten.addmm, aten.addmm_, aten._grouped_mm, aten.convolution, aten.convolution_backward)
MFU, RATE = "throughput/mfu", "throughput/tokens_per_second_per_device"


@pytest.fixture
def values(tiny, tmp_path):
    def make(family, trainer="dpo", changes=None, **config):
        from random_models import VISION_FAMILIES

        rows = ROWS.get(trainer, prompt_rows)(4, [1, 0, 2] if family in VISION_FAMILIES else [0])
        changes = {"train.max_tokens_per_microbatch": 10_000} | (changes or {})
        return overrides(trainer, tiny(family, **config), write_rows(tmp_path, rows), changes)

    return make


def collected(context, trainer):
    context.step = 1
    return trainer.inputs(trainer.annotate(trainer.collect(1)))


def counted_and_executed(chosen):
    """The products with weights, in one forward and backward pass."""
    with assembled(chosen) as (context, trainer):
        groups, count = collected(context, trainer), UpdateFlops.of(context.models.root)
        with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            context.models.passes.run(groups, None, trainer.request)[1].backward()
        attention = count.policy(groups, trainer.request).attention * (1 + (count.critic is not None))
        executed = sum(counter.get_flop_counts()["Global"].get(operator, 0) for operator in WITH_WEIGHTS)
        return count(groups, trainer.request) - attention, executed


EXACT = 1e-9
# In the first of these two layers, the count has gradients for the inputs of keys and values, which nothing needs.
FIRST_LAYER = 0.03


@pytest.mark.parametrize(
    ("family", "trainer", "changes", "tolerance"),
    [
        ("qwen2_5_vl", "dpo", {}, EXACT),
        ("qwen3_moe", "sft", {}, EXACT),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("qwen2_5_vl", "sft", {"model.freeze_vision": True}, EXACT),
                ("qwen2_5_vl", "papo", {"trainer.perception.masked_grad": True}, EXACT),
                ("llama", "rm", {"trainer.lm_coef": 0.5}, EXACT),
                ("llama", "rm", {}, EXACT),
                ("qwen2_5_vl", "sft", LORA, FIRST_LAYER),
                ("llama", "dpo", LORA | {"model.quantize": "nf4"}, FIRST_LAYER),
                *((name, "dpo", {}, EXACT) for name in ("gpt2", "gpt_oss", "qwen3_vl", "smolvlm", "gemma3", "glm4v")),
                # These run a little more than is counted, such as a class token, or capped logits a second time.
                *((name, "dpo", {}, 0.05) for name in ("llava", "gemma4_text", "lfm2", "qwen3_5_moe_text")),
            ]
        ),
    ],
)
def test_the_products_with_weights_are_those_that_torch_counts(values, family, trainer, changes, tolerance):
    if "model.quantize" in changes:
        pytest.importorskip("bitsandbytes")
    counted, executed = counted_and_executed(values(family, trainer, changes))
    assert counted == pytest.approx(executed, rel=tolerance)


@slow
def test_a_critic_counts(values, tiny):
    counted, executed = counted_and_executed(values("llama", "ppo", {"trainer.critic.path": tiny("llama", seed=1)}))
    assert counted == executed


@slow
def test_a_teachers_logits_count_once_though_the_backward_pass_makes_them_again(values, tiny):
    chosen = values("llama", "distill", {"trainer.teacher.path": tiny("llama", seed=1, vocab_size=400)}, vocab_size=400)
    counted, executed = counted_and_executed(chosen | {"rollout.ignore_eos": True})
    assert executed - counted == (4 * 4 * 6) * 2 * 32 * 400


@pytest.mark.parametrize("family", ["qwen2_5_vl", *(pytest.param(f, marks=slow) for f in ("qwen3_vl", "smolvlm"))])
def test_a_towers_forward_with_its_windows_is_what_torch_counts(values, family):
    with assembled(values(family, changes={"model.freeze_vision": True})) as (context, trainer):
        backbone, prompt = context.models.root.policy, collected(context, trainer)[2].prompt
        with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            backbone.family.encode_images(backbone.model, [prompt], context.world.device)
        assert sum(BackboneFlops(backbone).tower(prompt)) == pytest.approx(counter.get_total_flops(), rel=EXACT)


def test_attention_counts_the_pairs_in_each_layers_mask(values):
    with assembled(values("gemma3_text")) as (context, trainer):
        group = collected(context, trainer)[1]
        found = BackboneFlops(context.models.root.policy)([group], trainer.request).attention
    pairs = 0
    for index, response in enumerate(group.responses):
        causal = torch.ones(2 * [len(group.prompt) + len(response) - 1]).tril()
        # One layer has a window of 4. The prompt's rows count with the first response.
        pairs += (causal + causal.triu(-3))[len(group.prompt) * bool(index) :].sum()
    assert found == 6 * 2 * 32 * pairs


def test_layers_may_differ_in_their_heads():
    config = AutoConfig.for_model("dots3_note_text")
    assert config.is_heterogeneous and sum(_query_widths(config).values()) > 0


def needed(chosen):
    with assembled(chosen) as (context, trainer):
        (stepper := Stepper(context, trainer)).step(1)
        return stepper.flops


@slow
def test_recomputation_padding_and_split_groups_add_nothing(values):
    chosen = values("llama", "grpo")
    wasteful = UNSHARED | {"model.gradient_checkpointing": True, "train.max_tokens_per_microbatch": 24}
    assert needed(chosen | wasteful | {"train.passes": 2}) == 2 * needed(chosen) > 0


def test_a_start_that_prompts_have_in_common_counts_once(values):
    with assembled(values("llama", changes={"data.system_prompt": "hello world " * 100})) as (context, trainer):
        groups, count = collected(context, trainer), UpdateFlops.of(context.models.root)
        assert count(groups, trainer.request) < 0.6 * sum(count([group], trainer.request) for group in groups)


def test_mfu_is_over_the_updates_time_and_absent_where_it_is_not_known(values, monkeypatch):
    (on_cpu,) = take_steps(values("llama")).metrics
    assert MFU not in on_cpu
    assert on_cpu[RATE] == on_cpu["tokens_per_second"]
    monkeypatch.setattr("swiftrl.engine.step.peak_flops", lambda *_: 1e12)
    first, second = take_steps(values("llama", changes={"train.steps": 2})).metrics
    for line in (first, second):
        assert line[MFU] * line["time/update"] * 1e12 == pytest.approx(needed(values("llama")))
    assert MFU not in take_steps(values("t5")).metrics[0]


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", torch.bfloat16, 989),
        ("NVIDIA H100 80GB HBM3", torch.float32, 66.9),
        ("NVIDIA H100 PCIe", torch.bfloat16, 756),
        ("NVIDIA H200", torch.bfloat16, 989),
        ("NVIDIA H20-3e", torch.bfloat16, 148),
        ("NVIDIA H20", torch.float32, math.nan),
        ("NVIDIA A100-SXM4-80GB", torch.bfloat16, 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", torch.bfloat16, math.nan),
        ("NVIDIA RTX A1000", torch.bfloat16, math.nan),
        ("NVIDIA L40S", torch.bfloat16, 362),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", torch.bfloat16, math.nan),
        ("AMD Instinct MI300X", torch.bfloat16, 1307),
    ],
)
def test_a_cards_peak_goes_by_the_words_of_its_name(monkeypatch, name, dtype, tflops):
    backend = SimpleNamespace(get_device_properties=lambda _: SimpleNamespace(name=name))
    monkeypatch.setattr(devices, "_backend", lambda _: backend)
    assert devices.peak_flops(torch.device("cuda"), dtype) == pytest.approx(1e12 * tflops, nan_ok=True)
