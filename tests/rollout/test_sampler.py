import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from random_models import unsettle

from swiftrl.messages import UserError
from swiftrl.models.kernels import decoding_layer
from swiftrl.rollout import sampler
from swiftrl.rollout.interface import SamplingOptions
from tests import plain
from tests.models.forward.test_both_forwards import TEXT, TODAYS, VISION
from tests.training import (
    LORA,
    UNSHARED,
    assembled,
    assert_close,
    assert_identical,
    overrides,
    prompt_rows,
    randomise_adapter,
    uneven,
    write_rows,
)

SAMPLING = SamplingOptions(samples=3, max_new_tokens=8, key=(0,))


@pytest.fixture
def policy(tmp_path):
    def assemble(folder, changes=None, rows=3):
        """GPT-2 stands for the models that go row by row."""
        config = transformers.AutoConfig.from_pretrained(folder)
        data = write_rows(tmp_path, prompt_rows(rows, [1, 0, 2] if hasattr(config, "vision_config") else [0]))
        changes = (UNSHARED if config.model_type == "gpt2" else {}) | (changes or {})
        return assembled(overrides("grpo", str(folder), data, changes))

    return assemble


def ids_of(sampled):
    return [[response.ids.tolist() for response in responses] for responses in sampled]


def with_generation_config(folder, copy, **values):
    path = shutil.copytree(folder, copy) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return copy


@pytest.mark.parametrize(
    ("family", "changes"),
    [(family, {}) for family in (*TEXT, *VISION, *TODAYS)]
    + [("gemma2", UNSHARED), ("llava", UNSHARED), ("qwen3_5", UNSHARED)],
)
@torch.no_grad()
def test_samples_are_those_of_plain_transformers(policy, tiny, family, changes):
    """Greedy ones are its `generate`'s, and drawn ones have its log-probs and entropy."""
    changes = changes | LORA | {"model.gradient_checkpointing": True}
    with policy(plain.model_folder(tiny, family), changes) as (context, _):
        randomise_adapter(context.models.root)
        engine, groups, twin = context.rollouts.engine, context.draw(3), plain.twin_of(context)
        greedy = engine.sample(groups, replace(SAMPLING, samples=1, temperature=0))
        drawn = engine.sample(groups, replace(SAMPLING, samples=2, temperature=0.7))
    for group, (best,), responses in zip(groups, greedy, drawn, strict=True):
        inputs = plain.row_inputs(group.prompt, best.ids[:0])
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        generated = twin.generate(**inputs, do_sample=False, max_new_tokens=8, suppress_tokens=engine.banned or None)
        assert best.ids.tolist() == generated[0, len(group.prompt) :].tolist()
        for response in responses:
            every = plain.distributions(twin, group.prompt, response.ids, 0.7, engine.banned)
            assert_close(response.sampler_logprobs, every.gather(1, response.ids[:, None])[:, 0])
            assert_close(response.sampler_entropy, torch.special.entr(every.exp()).sum(-1))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "qwen3_5_text", "gpt_oss", "gpt2"])
def test_samples_do_not_depend_on_their_batch(policy, tiny, family):
    """With room for some of the groups, new ones take the place of those that finish."""
    with policy(uneven(tiny, family), rows=7) as (context, _):
        engine, groups = context.rollouts.engine, context.draw(7)
        sampling = replace(SAMPLING, samples=2, max_new_tokens=12, top_p=0.9, record_support=True)
        together = engine.sample(groups, sampling)
        assert len({len(response) for responses in together for response in responses}) > 3
        for engine.max_rows in (1, 4, 8):
            apart = engine.sample(groups[::-1], sampling)[::-1]
            assert ids_of(apart) == ids_of(together)
            assert_close(*([[r.sampler_logprobs for r in group] for group in each] for each in (apart, together)))
        assert ids_of(engine.sample(groups, replace(sampling, key=(1,)))) != ids_of(together)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        *((family, {}) for family in ("mistral_sliding", "qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")),
    ],
)
def test_a_cpu_decodes_llamas_kin_in_columns_and_gets_their_logprobs(policy, tiny, monkeypatch, family, config):
    of_columns, layers = decoding_layer.of_columns, set()
    monkeypatch.setattr(decoding_layer, "of_columns", lambda layer, x: layers.add(layer) or of_columns(layer, x))
    with policy(tiny(family, **config)) as (context, _):
        # As they are made, norms are ones and biases are zeros.
        torch.manual_seed(0)
        unsettle(model := context.models.policy.backbone.model)
        groups, twin = context.draw(2), plain.twin_of(context)
        sampled = context.rollouts.engine.sample(groups, replace(SAMPLING, max_new_tokens=12, ignore_eos=True))
    groups = [replace(group, responses=responses) for group, responses in zip(groups, sampled, strict=True)]
    expected = plain.logprobs(twin, groups, banned=context.encoder.banned_ids)
    assert_close([r.sampler_logprobs for responses in sampled for r in responses], expected)
    assert len(layers) == 7 * len(model.get_decoder().layers)
    assert not any("forward" in vars(layer) for layer in model.get_decoder().layers)


@pytest.mark.parametrize("samples", [2, 35])
def test_few_rows_and_many_are_drawn_in_float32_from_a_16_bit_checkpoint(policy, tiny, samples):
    lora = {"model.lora": {"r": 4, "targets": ["q_proj", "up_proj"]}}
    with policy(tiny("qwen2", dtype=torch.bfloat16), lora) as (context, _):
        randomise_adapter(context.models.root)
        groups, twin = context.draw(2), plain.twin_of(context)
        sampled = context.rollouts.engine.sample(groups, SamplingOptions(samples, 4, (0,), ignore_eos=True))
    groups = [replace(group, responses=responses) for group, responses in zip(groups, sampled, strict=True)]
    assert_close([r.sampler_logprobs for responses in sampled for r in responses], plain.logprobs(twin, groups))


def test_long_responses_and_equal_prompts_keep_their_own_context(policy, tiny):
    with policy(tiny("llama")) as (context, _):
        first, second = context.draw(2)
        groups = [first, second, replace(second, prompt=first.prompt)]
        sampled = context.rollouts.engine.sample(groups, SamplingOptions(2, 70, (0,), ignore_eos=True))
    assert ids_of(sampled)[0] != ids_of(sampled)[2]
    groups = [replace(group, responses=responses) for group, responses in zip(groups, sampled, strict=True)]
    found = [response.sampler_logprobs for responses in sampled for response in responses]
    assert_close(found, plain.logprobs(plain.load(tiny("llama")), groups))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["smolvlm", "gpt2"])
def test_sampling_leaves_the_model_as_it_was(policy, tiny, family, dtype):
    with policy(tiny(family), LORA | {"model.dtype": dtype}) as (context, _):
        root = context.models.root
        randomise_adapter(root)
        weights, modules = {name: w.clone() for name, w in root.state_dict().items()}, list(root.modules())
        modes, config = [module.training for module in modules], root.policy.model.generation_config
        context.rollouts.engine.sample(context.draw(3), SAMPLING)
    assert_identical(dict(root.state_dict()), weights)
    assert (list(root.modules()), [module.training for module in modules]) == (modules, modes)
    assert root.policy.model.generation_config is config


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_models_own_sampling_settings_do_not_apply(policy, tiny, tmp_path, family):
    own = {
        "do_sample": True,
        "top_k": 1,
        "temperature": 0.1,
        "repetition_penalty": 9.0,
        "suppress_tokens": [*range(99)],
    }
    sampled = []
    for folder in (tiny(family), with_generation_config(tiny(family), tmp_path / "model", **own)):
        with policy(folder) as (context, _):
            sampled += ids_of(context.rollouts.engine.sample(context.draw(1), replace(SAMPLING, samples=8)))
    assert sampled[0] == sampled[1]
    assert len(set(map(tuple, sampled[1]))) == 8


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_generation_configs_stop_tokens_count_beside_the_tokenizers(policy, tiny, family):
    with policy(uneven(tiny, family)) as (context, _):
        stops = {context.encoder.tokenizer.eos_token_id, *range(1, 256, 5)}
        assert set(context.rollouts.engine.stop_ids) == stops
        sampled = context.rollouts.engine.sample(context.draw(3), replace(SAMPLING, max_new_tokens=4))
    responses = [response for group in sampled for response in group]
    assert {response.truncated for response in responses} == {True, False}
    for response in responses:
        *body, last = response.ids.tolist()
        assert stops.isdisjoint(body)
        assert (last not in stops) == response.truncated
        assert len(response) == 4 or not response.truncated


def test_a_model_that_prefers_the_image_placeholder_never_draws_it(policy, tiny):
    with policy(tiny("qwen2_5_vl")) as (context, _):
        model = context.models.policy.backbone.model
        placeholders = [model.config.image_token_id, model.config.video_token_id]
        model.lm_head.weight.data[placeholders] = 100 * torch.tensor([[1.0], [-1.0]])
        sampled = context.rollouts.engine.sample(context.draw(3), SAMPLING)
    assert set(placeholders).isdisjoint(token for group in ids_of(sampled) for ids in group for token in ids)


def test_out_of_memory_halves_the_batch_and_gives_the_same_samples(policy, tiny, monkeypatch):
    decode, room = sampler.SharedDecoder.decode, [1]

    def cramped(self, groups, drafts, capacity, replies):
        decode(self, groups, drafts, capacity, replies)
        if capacity > room[0]:
            raise torch.OutOfMemoryError("out of memory")

    with policy(tiny("llama"), rows=4) as (context, _):
        engine, groups = context.rollouts.engine, context.draw(4)
        expected = ids_of(engine.sample(groups, SAMPLING))
        monkeypatch.setattr(sampler.SharedDecoder, "decode", cramped)
        assert ids_of(engine.sample(groups, SAMPLING)) == expected
        assert engine.max_rows == SAMPLING.samples
        room[0] = 0
        with pytest.raises(UserError, match=r"rollout\.group_size"):
            engine.sample(groups, SAMPLING)
