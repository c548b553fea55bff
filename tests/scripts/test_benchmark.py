"""Both sides of the benchmark run, and train the same weights. Its figures come from the script, not from here."""

from dataclasses import replace

import pytest
from PIL import Image
from timing.context import measure_activations
from timing.inputs import model_path, rows, system_prompt
from timing.ours import time_ours
from timing.theirs import time_trl
from timing.turns import time_turns
from timing.work import WORKS
from transformers import AutoProcessor, AutoTokenizer

from tests.distributed.processes import on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo-image", "grpo-image-full", "grpo-text", "dpo-text", "dpo-image", "rm-text"])
def test_both_sides_train_the_same_weights(name, tiny, shared_data, tmp_path):
    model = tiny("smolvlm" if "image" in name else "qwen2")
    work = replace(WORKS[name], model=model, prompts=1, samples=2, tokens=3)
    ours, theirs = time_ours(work, shared_data, tmp_path, 1), time_trl(work, shared_data, tmp_path, 1, 2)
    assert ours["trained"] == theirs["trained"]
    assert len(ours["seconds"]) == len(theirs["seconds"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "shape", "expected"),
    [
        ("papo-paper", "qwen2_5_vl", {"samples": 2, "tokens": 3, "image_side": 56}, {"response": 18}),
        ("grpo-text-system", "qwen2", {"prompts": 2, "tokens": 3, "system_tokens": 70}, {"response": 12}),
        ("grpo-tools", "qwen2", {"prompts": 1, "samples": 2, "tokens": 8}, {"response": 16, "calls": 6}),
        ("sft-mixed", "qwen2", {"prompts": 4}, {}),
    ],
)
def test_both_sides_count_the_same_tokens_in_a_step(name, family, shape, expected, tiny, shared_data, tmp_path):
    work = replace(WORKS[name], model=tiny(family), **shape)
    ours, theirs = time_ours(work, shared_data, tmp_path, 2, flops=False), time_trl(work, shared_data, tmp_path, 2, 1)
    assert ours["counts"] == theirs["counts"] == ours["counts"] | expected
    assert ours["trained"] == theirs["trained"]
    assert len(ours["seconds"]) == len(theirs["seconds"]) == 2


@pytest.mark.slow
def test_the_papers_pictures_reach_the_model_at_their_size(shared_data, tmp_path):
    work = WORKS["papo-paper"]
    images = [Image.open(name) for row in rows(work, shared_data, tmp_path) for name in row["images"]]
    processor = AutoProcessor.from_pretrained(model_path(work, tmp_path)).image_processor
    assert processor(images, return_tensors="pt")["image_grid_thw"].tolist() == 3 * [[1, 896 // 14, 896 // 14]]


def test_the_system_prompt_has_the_works_length(tiny, shared_data):
    work = replace(WORKS["grpo-text-system"], model=tiny("qwen2"))
    assert len(AutoTokenizer.from_pretrained(work.model).encode(system_prompt(work, shared_data))) == 1000


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("turns-text", "qwen2"), ("turns-image", "smolvlm")])
def test_four_turns_are_compared_with_one_of_as_many_tokens(name, family, tiny, shared_data, tmp_path):
    work = replace(WORKS[name], model=tiny(family), samples=2, tokens=9)
    episodes, as_long, as_sampled = time_turns(work, shared_data, tmp_path, 1)
    assert [case["turns"] for case in (episodes, as_long, as_sampled)] == [4, 1, 1]
    assert episodes["sampled"] == as_sampled["sampled"] == 9 < as_long["sampled"]
    assert as_long["sampled"] == pytest.approx(9 + episodes["read"], abs=1.5)  # A sampled stop token saves a read one.


@pytest.mark.slow
def test_a_context_group_is_compared_with_one_process_on_the_same_sequence(tiny, shared_data, tmp_path):
    work = replace(WORKS["context-text"], model=tiny("llama"), tokens=300)
    alone, split = (on_ranks(size, measure_activations, work, shared_data, tmp_path, size)[0] for size in (1, 2))
    assert split["tokens"] == alone["tokens"] > 300
    assert (split["loss"], split["grad_norm"]) == pytest.approx((alone["loss"], alone["grad_norm"]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prefix-qwen3_5", "prefix-gemma3"])
def test_the_two_forwards_train_the_same_weights_and_the_shared_one_multiplies_less(name, tiny, shared_data, tmp_path):
    work = replace(WORKS[name], model=tiny(WORKS[name].model), samples=3, tokens=2)
    shared, by_row = (time_ours(replace(work, shared_prefix=on), shared_data, tmp_path, 1) for on in (True, False))
    assert shared["trained"] == by_row["trained"]
    assert 0 < 2 * shared["flops"] < by_row["flops"]


@pytest.mark.parametrize("name", WORKS)
def test_the_data_fills_every_step(name, shared_data, tmp_path):
    assert len(rows(WORKS[name], shared_data, tmp_path)) == WORKS[name].prompts
