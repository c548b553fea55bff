import pytest
import torch
import transformers

import swiftrl
from tests import plain
from tests.training import (
    UNSHARED,
    assert_close,
    overrides,
    prompt_rows,
    samples,
    step_metrics,
    take_steps,
    train,
    uneven,
    write_rows,
)

FLAT_WHERE_ODD = {"rewards.varied.fn": "tests.training:varied_or_flat"}


def flat(completions, **_):
    return [0.2] * len(completions)


def some_unknown(completions, answer, **_):
    """[1, 0, None] for row 0, and [1, None, None] for row 1."""
    return [[1, None if gold == "1" else 0, None][index % 3] for index, gold in enumerate(answer)]


@pytest.fixture
def values(tiny, tmp_path):
    def make(changes=None, rows=4, family="llama"):
        return overrides("grpo", uneven(tiny, family), write_rows(tmp_path, prompt_rows(rows)), changes)

    return make


def responses_of(steps):
    return [response for group in steps.groups for response in group.responses]


def per_token(values, responses):
    return values.repeat_interleave(torch.tensor([len(response) for response in responses]))


@pytest.mark.parametrize("replay", [True, False])
def test_the_ratio_is_over_the_support_and_the_other_terms_over_the_vocabulary(values, tiny, replay):
    """All at the rollout's temperature."""
    changes = {"rollout.temperature": 0.5, "rollout.top_k": 12, "rollout.top_p": 0.8, "rollout.replay_mask": replay}
    chosen = values(changes | {"trainer.kl_coef": 0.3, "trainer.ref_path": tiny("llama", seed=1)})
    steps, model = take_steps(chosen), plain.load(chosen["model.path"])
    responses, pairs = responses_of(steps), [(g.prompt, r.ids) for g in steps.groups for r in g.responses]
    every = torch.cat([plain.distributions(model, *pair, temperature=0.5) for pair in pairs])
    ids = torch.cat([response.ids for response in responses])[:, None]
    top = every.topk(12)
    shares = top.values.softmax(-1)
    support = torch.zeros_like(every, dtype=torch.bool).scatter(1, top.indices, shares.cumsum(-1) - shares < 0.8)
    assert support.gather(1, ids).all()
    within = (every.masked_fill(~support, -torch.inf).log_softmax(-1) if replay else every).gather(1, ids)[:, 0]
    reference = torch.cat(plain.logprobs(plain.load(tiny("llama", seed=1)), steps.groups, 0.5)).detach()
    difference = reference - every.gather(1, ids)[:, 0]
    kl = (difference.exp() - difference - 1).clamp(max=10)
    loss = (-(within - within.detach()).exp() * per_token(plain.advantages(steps.groups), responses) + 0.3 * kl).mean()

    weights, norm = plain.descend(model, loss)
    assert_close(steps.after, weights, 1e-6)
    expected = {"loss": loss.item(), "grad_norm": norm, "kl/ref": kl.mean().item(), "rollout/logprob_gap": 0}
    expected["entropy"] = torch.special.entr(every.exp()).sum(-1).mean().item()
    assert {name: steps.metrics[0][name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("passes", [1, 2])
def test_the_gap_is_rounding_and_shows_a_sampler_that_disagrees(values, passes, caplog):
    def hotter(context, _):
        object.__setattr__(context.rollouts.sampling, "temperature", 2.0)

    chosen = values({"train.passes": passes, "train.steps": 2})
    assert all(line["rollout/logprob_gap"] < 1e-5 for line in take_steps(chosen).metrics)
    assert "logprob_gap" not in caplog.text
    assert take_steps(chosen, hotter).metrics[0]["rollout/logprob_gap"] > 0.1
    assert "logprob_gap" in caplog.text


@pytest.mark.parametrize(
    "changes", [{}, {"trainer.aggregation": "sequence", "train.passes": 2}, {"train.passes": 2, "optim.lr": 0}]
)
def test_skipping_groups_without_advantage_changes_no_weight(values, changes):
    ran = set()

    def watch(_, trainer):
        loss = trainer.loss
        trainer.loss = lambda groups, *rest: ran.update(g.example.row for g in groups) or loss(groups, *rest)

    chosen = values(FLAT_WHERE_ODD | changes)
    skipping = take_steps(chosen, watch)
    running = take_steps(chosen, lambda _, trainer: setattr(trainer, "carries_loss", lambda group: True))
    assert ran == {0, 2}
    assert_close(skipping.after, running.after, 1e-6)
    # A skipped group's entropy is the sampler's, so it cannot follow weights that move between passes.
    entropy = [] if "trainer.aggregation" in changes else ["entropy"]
    for name in ("loss", "grad_norm", "clip_fraction", "groups/zero_variance", *entropy):
        assert skipping.metrics[0][name] == pytest.approx(running.metrics[0][name], abs=1e-5)


class OwnGrpo(swiftrl.Grpo):
    pass


@pytest.mark.parametrize(
    ("changes", "positions"),
    [({}, []), ({"train.passes": 2}, [0]), (UNSHARED, [2, 3]), ({"model.dtype": "bfloat16"}, [2, 3])],
)
def test_old_is_computed_only_where_no_pass_has_it_and_always_for_a_subclass(values, changes, positions):
    def steps_of(kind):
        def watch(context, trainer):
            trainer.__class__, infer = kind, context.infer
            context.infer = lambda groups, request: ran.extend(g.position for g in groups) or infer(groups, request)

        ran = []
        return take_steps(values(changes | {"train.prompts_per_update": 2, "trainer.kl_coef": 0.1}), watch), ran

    (sparing, ran), (whole, all_ran) = steps_of(swiftrl.Grpo), steps_of(OwnGrpo)
    assert (sorted(ran), sorted(all_ran)) == (positions, [0, 1, 2, 3])
    assert all(response.old is not None for response in responses_of(whole))
    assert "rollout/logprob_gap" in sparing.metrics[0]
    if "model.dtype" not in changes:
        assert_close(sparing.after, whole.after)


@pytest.mark.parametrize("changes", [{}, {"train.prompts_per_update": 2}])
def test_equal_rewards_move_nothing(values, changes):
    steps = take_steps(values(changes | {"rewards.varied.fn": f"{__file__}:flat", "rollout.group_size": 7}))
    assert [steps.metrics[0][name] for name in ("loss", "grad_norm", "groups/zero_variance")] == [0, 0, 1]
    assert_close(steps.after, steps.before, 0)


def test_a_reward_of_none_is_left_out(values, tmp_path):
    changes = {"rewards.varied.fn": f"{__file__}:some_unknown", "rollout.group_size": 3, "trainer.advantage": "mean"}
    run = train(tmp_path / "run", values(changes, rows=2))
    assert [line["advantage"] for line in samples(run)] == [0.5, -0.5, 0, 0, 0, 0]
    assert step_metrics(run)[0]["reward/mean"] == pytest.approx(2 / 3)


def test_truncated_responses_can_be_kept_out_of_the_loss_and_its_token_count(values):
    chosen = values({"trainer.mask_truncated": True, "rollout.max_new_tokens": 4})
    steps, model = take_steps(chosen), plain.load(chosen["model.path"])
    responses, logprobs = responses_of(steps), torch.cat(plain.logprobs(model, steps.groups))
    truncated = torch.tensor([response.truncated for response in responses])
    assert 0 < steps.metrics[0]["response/truncated"] == truncated.double().mean() < 1
    losses = -logprobs * per_token(plain.advantages(steps.groups), responses)
    assert_close(steps.after, plain.descend(model, losses[per_token(~truncated, responses)].mean())[0], 1e-6)


@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_with_every_token_masked_the_loss_is_zero(values, aggregation):
    changes = {"trainer.mask_truncated": True, "rollout.ignore_eos": True, "trainer.aggregation": aggregation}
    (metrics,) = take_steps(values(changes)).metrics
    assert [metrics[name] for name in ("loss", "grad_norm", "updates/skipped")] == [0, 0, 0]


def test_dynamic_sampling_fills_the_step_with_groups_that_vary(values):
    chosen = values(FLAT_WHERE_ODD | {"trainer.dynamic_sampling": {}, "train.prompts_per_step": 3}, rows=12)
    steps, model = take_steps(chosen), plain.load(chosen["model.path"])
    assert [(group.position, group.example.row) for group in steps.groups] == [(0, 0), (1, 2), (2, 4)]
    assert (steps.metrics[0]["groups/rounds"], steps.metrics[0]["groups/zero_variance"]) == (2, 2 / 5)
    losses = -torch.cat(plain.logprobs(model, steps.groups)) * per_token(
        plain.advantages(steps.groups), responses_of(steps)
    )
    assert_close(steps.after, plain.descend(model, losses.mean())[0], 1e-6)


def test_dynamic_sampling_can_watch_one_reward_and_draws_afresh_for_a_row_that_comes_again(values):
    changes = {"rewards.odd.fn": "tests.training:varied_or_flat", "trainer.dynamic_sampling.reward": "odd"}
    first, second = take_steps(values(changes | {"train.prompts_per_step": 2}, rows=2)).groups
    assert first.example.row == second.example.row == 0
    assert [r.ids.tolist() for r in first.responses] != [r.ids.tolist() for r in second.responses]


@pytest.mark.parametrize(("reward", "found"), [(FLAT_WHERE_ODD, 2), ({"rewards.varied.fn": f"{__file__}:flat"}, 0)])
def test_dynamic_sampling_goes_on_with_what_it_has_and_says_so(values, tmp_path, caplog, reward, found):
    run = train(tmp_path / "run", values(reward | {"trainer.dynamic_sampling.max_rounds": 1}))
    assert f"{found} of 4 groups" in caplog.text
    assert (step_metrics(run)[0]["grad_norm"] > 0) == bool(found)


@pytest.mark.parametrize("template", ["auto", False])
def test_the_ids_that_are_trained_on_have_one_bos(values, template):
    chosen = values({"data.chat_template": template})
    bos = transformers.AutoTokenizer.from_pretrained(chosen["model.path"]).bos_token_id
    for group in take_steps(chosen).groups:
        assert (group.prompt.ids == bos).nonzero().tolist() == [[0]]


def low_ids(completion_ids, **_):
    return [sum(token < 50 for token in ids) / len(ids) for ids in completion_ids]


def test_the_reward_rises(values):
    changes = {"rewards.varied.fn": f"{__file__}:low_ids", "rollout.max_new_tokens": 3, "rollout.group_size": 8}
    metrics = take_steps(values(changes | {"optim.name": "adamw", "optim.lr": 0.02, "train.steps": 12})).metrics
    assert metrics[0]["reward/mean"] < 0.4
    assert metrics[-1]["reward/mean"] > 0.8
