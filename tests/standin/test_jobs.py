"""Whole jobs on a device that has a GPU's rules. A feature that touches tensors adds a case here."""

import json

import pytest
import torch
from random_models import VISION_FAMILIES

from tests import plain
from tests.standin import jobs
from tests.standin.device import on_standin
from tests.training import (
    LORA,
    ONLINE,
    UNSHARED,
    assert_close,
    assert_identical,
    conversation_rows,
    eval_metrics,
    final_weights,
    overrides,
    pair_rows,
    prompt_rows,
    ranked_rows,
    samples,
    step_metrics,
    train,
    uneven,
    write_rows,
)

FLASH = ("aten._flash_attention_forward", "aten._flash_attention_backward")
FLOAT32 = {"model.dtype": "float32"}
SAMPLING_MASKS = {"rollout.top_k": 20, "rollout.top_p": 0.9}
ADAMW = {"optim.name": "adamw", "optim.lr": 1e-3, "optim.max_grad_norm": 1.0}


@pytest.fixture
def job(tiny, tmp_path):
    """Two steps on rows with and without images, and an evaluation."""

    def values(trainer, family, changes, **model):
        make = {"dpo": pair_rows, "rm": ranked_rows, "sft": conversation_rows}.get(trainer, prompt_rows)
        rows = make(5, images=[1, 0] if family in VISION_FAMILIES else [0])
        chosen = {"train.steps": 2, "train.prompts_per_step": 2, "data.eval": write_rows(tmp_path, rows[4:], "eval")}
        if trainer in ONLINE:
            chosen |= {"trainer.kl_coef": 0.1, "rollout.max_new_tokens": 4}
        return overrides(trainer, uneven(tiny, family, **model), write_rows(tmp_path, rows[:4]), chosen | changes)

    return values


def assert_same_run(found, expected, assert_weights):
    assert [sample.get("response_ids") for sample in samples(found, 2)] == [
        sample.get("response_ids") for sample in samples(expected, 2)
    ]
    assert all(line["grad_norm"] > 0 for line in step_metrics(expected))
    assert_weights(final_weights(found), final_weights(expected))


def assert_equals_the_cpu(folder, values):
    calls = on_standin(jobs.train_whole, folder / "standin", values | FLOAT32)
    assert calls["aten.mm"] and not any(calls[name] for name in FLASH)
    assert_same_run(folder / "standin", train(folder / "cpu", values | FLOAT32), assert_close)


def assert_stops_resumes_and_evaluates(folder, values):
    calls = on_standin(jobs.train_whole, folder / "whole", values)
    # Trying the kernel at the start takes one call for the language model, and one for a vision tower.
    assert all(calls[name] > 2 for name in FLASH)
    on_standin(jobs.train_until_stopped, folder / "broken", values)
    assert len(step_metrics(folder / "broken")) == 1
    results = on_standin(jobs.resume_and_evaluate, folder / "broken", values)
    assert_same_run(folder / "broken", folder / "whole", assert_identical)
    logged = {key: value for key, value in eval_metrics(folder / "whole")[-1].items() if key.startswith("eval/")}
    assert logged and {key: results[key] for key in logged} == pytest.approx(logged)


@pytest.mark.parametrize(
    ("trainer", "family", "changes"),
    [
        ("papo", "smolvlm", {"model.freeze_vision": False}),
        ("grpo", "qwen2", LORA | SAMPLING_MASKS),
        pytest.param("ppo", "qwen2_5_vl", {}, marks=pytest.mark.slow),
        pytest.param("dpo", "qwen3_vl", {}, marks=pytest.mark.slow),
        pytest.param("rm", "llama", LORA, marks=pytest.mark.slow),
        pytest.param("grpo", "qwen2", LORA | {"model.quantize": "nf4"}, marks=pytest.mark.slow),
        ("grpo", "llava", UNSHARED),
        ("papo", "qwen3_5", {}),
        *(pytest.param("grpo", family, LORA, marks=pytest.mark.slow) for family in ("gemma3", "gemma4", "gpt_oss")),
        pytest.param("sft", "qwen2", {}, marks=pytest.mark.slow),
    ],
)
def test_in_float32_the_weights_are_the_cpus(job, tmp_path, trainer, family, changes):
    assert_equals_the_cpu(tmp_path, job(trainer, family, {"model.shared_prefix": True} | changes))


@pytest.mark.parametrize(
    ("trainer", "family", "changes"),
    [
        pytest.param("papo", "qwen2_5_vl", LORA, marks=pytest.mark.slow),
        ("grpo", "qwen3_vl", SAMPLING_MASKS | {"model.freeze_vision": False}),
        ("ppo", "llama", LORA),
        pytest.param("dpo", "smolvlm", LORA, marks=pytest.mark.slow),
        pytest.param("rm", "qwen2_5_vl", {}, marks=pytest.mark.slow),
        pytest.param("sft", "qwen2", LORA, marks=pytest.mark.slow),
        pytest.param("sft", "qwen2_5_vl", LORA, marks=pytest.mark.slow),
    ],
)
def test_in_bfloat16_a_job_stops_resumes_and_is_evaluated(job, tmp_path, trainer, family, changes):
    assert_stops_resumes_and_evaluates(tmp_path, job(trainer, family, ADAMW | changes))


@pytest.fixture(params=["noise", pytest.param("puzzlevqa", marks=pytest.mark.slow)])
def main_recipe(request, tiny, tmp_path):
    """`papo_qwen_vl` with small batches, and without the two libraries that the stand-in cannot serve."""
    if request.param == "noise":
        rows = prompt_rows(5, images=[1])
        values = {"data.train": write_rows(tmp_path, rows[:4]), "data.eval": write_rows(tmp_path, rows[4:], "eval")}
        values["data.min_pixels"] = 56 * 56
    else:
        folder = request.getfixturevalue("shared_data") / "puzzlevqa"
        values = {"data.train": str(folder / "train.jsonl"), "data.eval": str(folder / "test.jsonl")}
    values |= {"recipe": "papo_qwen_vl", "model.path": uneven(tiny, "qwen2_5_vl"), "requires": None}
    values |= {"launch.strategy": "ddp", "rollout.engine": "builtin", "rollout.max_new_tokens": 4}
    values |= {"train.steps": 2, "train.prompts_per_step": 2, "train.prompts_per_update": 1}
    # A random model earns none of the recipe's rewards.
    return values | {"eval.max_rows": 1, "eval.samples": 2, "rewards.varied.fn": "tests.training:varied"}


def test_the_main_recipe_stops_resumes_and_is_evaluated_in_bfloat16(main_recipe, tmp_path):
    assert_stops_resumes_and_evaluates(tmp_path, main_recipe)
    assert json.loads((tmp_path / "whole" / "self_check.json").read_text())["status"] == "passed"


def test_the_main_recipe_gives_the_cpus_weights_in_float32(main_recipe, tmp_path):
    # The recipe's own optimizer moves no weight by as much as the tolerance.
    assert_equals_the_cpu(tmp_path, main_recipe | {"optim.name": "sgd", "optim.lr": 0.1})


@pytest.mark.parametrize(("trainer", "changes"), [("dpo", {}), pytest.param("papo", FLOAT32, marks=pytest.mark.slow)])
def test_a_deeper_model_makes_the_host_wait_no_more_often(job, tmp_path, trainer, changes):
    changes = changes | ({"rollout.ignore_eos": True} if trainer in ONLINE else {})
    shallow, deep = (
        on_standin(
            jobs.waits_in_the_second_step,
            tmp_path / f"depth-{depth}",
            job(trainer, "qwen2_5_vl", changes, num_hidden_layers=depth, vision={"depth": depth}),
        )
        for depth in (2, 4)
    )
    assert shallow and deep == shallow


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype", "rounding"), [("qwen3_vl", "float32", 1e-5), ("qwen2", "bfloat16", 0.1)])
def test_episodes_have_plain_logprobs_and_steps_wait_only_for_their_draws(job, family, dtype, rounding):
    values = job("grpo", family, {"model.dtype": dtype})
    groups, banned, waits = on_standin(jobs.sample_episodes, values)
    responses = [response for group in groups for response in group.responses]
    assert max(len(response.observations) for response in responses) > 1
    expected = torch.cat(plain.logprobs(plain.load(values["model.path"]), groups, banned=banned))
    assert (torch.cat([response.sampler_logprobs for response in responses]) - expected).abs().mean() < rounding
    # transformers' vision towers have waits of their own.
    ours = {line.partition(":")[0] for line in waits if line.startswith("swiftrl") or "vl" not in family}
    assert ours - {"swiftrl/rollout/step_graph.py", "swiftrl/models/kernels/vision_attention.py"} == {
        "swiftrl/rollout/token_sampler.py"
    }


@pytest.mark.parametrize(
    ("family", "changes", "replayed"),
    [
        ("qwen2_5_vl", LORA | SAMPLING_MASKS, True),
        pytest.param("qwen2", {"rollout.cuda_graphs": False}, False, marks=pytest.mark.slow),
        pytest.param("gemma3", FLOAT32, True, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {}, False, marks=pytest.mark.slow),
    ],
)
def test_a_decoding_step_is_one_wait_and_one_launch(job, family, changes, replayed):
    (_, few_waits, few_replays, _), (_, waits, replays, said) = on_standin(
        jobs.sample_twice, job("grpo", family, changes)
    )
    ((line, more_waits),) = (waits - few_waits).items()
    assert line.startswith("swiftrl/rollout/token_sampler.py") and more_waits == 15 - 9
    assert replays - few_replays == (15 - 9) * replayed and not said


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(jobs.a_layer_that_waits, "host wait", marks=pytest.mark.slow),
        (jobs.a_layer_that_the_host_steers, "logits differed"),
    ],
)
def test_a_step_that_cannot_be_replayed_goes_on_without_a_graph(job, fault, cause):
    _, (groups, _, replays, said) = on_standin(jobs.sample_twice, job("grpo", "llama", {}), fault)
    assert {len(response) for group in groups for response in group.responses} == {15}
    assert not replays and len(said) == 1 and cause in said[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(jobs.advantages_on_the_host, "on the same device"), (jobs.buffers_on_the_host, "inv_freq")],
)
def test_what_is_left_on_the_host_is_caught(job, tmp_path, fault, message):
    assert message in on_standin(jobs.message_after, fault, tmp_path / "run", job("grpo", "llama", {}))


@pytest.mark.slow
def test_autocast_does_not_widen_the_fused_norm():
    assert on_standin(jobs.dtype_of_a_16_bit_norm) == torch.bfloat16
