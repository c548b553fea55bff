import itertools
import math
import threading
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

from swiftrl.config.sections.loop import OptimSettings
from swiftrl.engine.step import Stepper, schedule_factor
from swiftrl.messages import UserError
from swiftrl.models.forward.batching import forward_tokens
from tests import plain
from tests.training import (
    LORA,
    UNSHARED,
    assembled,
    assert_close,
    assert_identical,
    overrides,
    prompt_rows,
    take_steps,
    trained_weights,
    uneven,
    write_rows,
)

BUDGET = "train.max_tokens_per_microbatch"


@pytest.fixture
def values(tiny, tmp_path):
    def make(changes=None, trainer="grpo", family="llama"):
        rows = prompt_rows(4, [1, 0, 2] if trainer == "papo" else [0])
        return overrides(trainer, uneven(tiny, family), write_rows(tmp_path, rows), changes)

    return make


def watching(batches):
    """Records the groups of each micro-batch that reaches the loss."""

    def prepare(_, trainer):
        loss = trainer.loss
        trainer.loss = lambda groups, *rest: batches.append(groups) or loss(groups, *rest)

    return prepare


def results(metrics):
    varying = ("time/", "memory/", "throughput/", "tokens_per_second")
    return {name: value for name, value in metrics.items() if not name.startswith(varying)}


def assert_same_steps(found, expected):
    assert_close(found.after, expected.after, 1e-6)
    for first, second in zip(found.metrics, expected.metrics, strict=True):
        assert results(first) == pytest.approx(results(second), abs=1e-5)


@pytest.mark.parametrize("aggregation", ["token", "sequence", "constant"])
@pytest.mark.parametrize(
    ("trainer", "family", "changes"),
    [
        (
            "grpo",
            "llama",
            {"trainer.kl_coef": 0.1, "train.passes": 2, "trainer.ratio": "sequence", "rollout.top_k": 20},
        ),
        ("grpo", "gpt2", UNSHARED | {"train.prompts_per_update": 3, "trainer.mask_truncated": True}),
        ("papo", "qwen2_5_vl", {"trainer.perception": {"coef": 0.5, "masked_grad": True, "entropy_coef": 0.1}}),
    ],
)
def test_the_update_does_not_depend_on_the_budget(values, trainer, family, changes, aggregation):
    chosen, few, many = values(changes | {"trainer.aggregation": aggregation}, trainer, family), [], []
    whole = take_steps(chosen | {BUDGET: 10_000}, watching(few))
    assert_same_steps(take_steps(chosen | {BUDGET: 1 if aggregation == "token" else 24}, watching(many)), whole)
    assert len(many) > 2 * len(few)
    assert len({len(response) for group in whole.groups for response in group.responses}) > 2


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_a_run_is_the_same_by_either_forward(values, family):
    chosen = values(LORA | {"train.steps": 2, "train.prompts_per_step": 3, "rollout.max_rows": 4}, "papo", family)
    assert_same_steps(take_steps(chosen | {"model.shared_prefix": False, BUDGET: 150}), take_steps(chosen))


def test_groups_that_are_split_use_every_sample_once(values):
    chosen, batches = values({"train.prompts_per_step": 3, "rollout.ignore_eos": True}), []
    whole = take_steps(chosen)
    room = len(whole.groups[0].prompt) + 3 * 6
    split = take_steps(chosen | {BUDGET: room}, watching(batches))
    ran = [response for batch in batches for group in batch for response in group.responses]
    assert ran == [response for group in split.groups for response in group.responses]
    assert len(ran) == 12
    assert all(forward_tokens(batch, shared=True) <= room for batch in batches)
    assert_same_steps(split, whole)


def test_a_group_of_one_is_refused(values):
    with pytest.raises(UserError, match=r"rollout\.group_size"):
        take_steps(values({"rollout.group_size": 1}))


def test_each_pass_makes_an_update_of_each_run_of_prompts(values):
    batches = []
    take_steps(values({"train.prompts_per_update": 3, "train.passes": 2}), watching(batches))
    assert [[group.example.row for group in batch] for batch in batches] == [[0, 1, 2], [3], [0, 1, 2], [3]]


def test_clipping_bounds_the_update_and_the_norm_is_logged_before_it(values):
    free, clipped = take_steps(values()), take_steps(values({"optim.max_grad_norm": 0.5}))
    norm = clipped.metrics[0]["grad_norm"]
    assert norm == free.metrics[0]["grad_norm"] > 0.5
    assert_close(clipped.after, {n: w + (free.after[n] - w) * 0.5 / norm for n, w in free.before.items()}, 1e-6)


def test_the_routers_loss_is_the_models_own(values):
    chosen = values({"train.prompts_per_step": 1, "rollout.ignore_eos": True}, family="qwen3_moe")
    without, steps = (take_steps(chosen | {"trainer.router_aux_coef": coef}) for coef in (0, 0.5))
    model, (group,) = plain.load(chosen["model.path"]), steps.groups
    rows = torch.stack([torch.cat([group.prompt.ids, response.ids]) for response in group.responses])
    auxiliary = model(rows, output_router_logits=True).aux_loss
    assert steps.metrics[0]["router/aux_loss"] == pytest.approx(auxiliary.item(), abs=1e-5)
    assert steps.metrics[0]["loss"] == pytest.approx(without.metrics[0]["loss"] + 0.5 * auxiliary.item(), abs=1e-5)
    gradients = plain.gradients(model, 0.5 * auxiliary)
    assert_close(steps.after, {name: w - 0.1 * gradients[name] for name, w in without.after.items()}, 1e-6)
    assert "router/aux_loss" not in without.metrics[0]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda value: value + math.inf, "the loss was inf"), (lambda v: v + (v - v.detach()).sqrt(), "norm was nan")],
)
def test_non_finite_updates_are_skipped_and_three_in_a_row_stop_the_run(values, spoil, cause):
    with assembled(values({"optim.name": "adamw", "optim.weight_decay": 0.1, "train.steps": 6})) as (context, trainer):
        stepper, loss = Stepper(context, trainer), trainer.loss

        def spoilt(*arguments):
            sound = loss(*arguments)
            return sound if context.step == 3 else replace(sound, value=spoil(sound.value))

        trainer.loss = spoilt
        for step in range(1, 6):
            before = trained_weights(context)
            skipped, after = stepper.step(step)[0]["updates/skipped"], trained_weights(context)
            assert skipped == (step != 3) == all(torch.equal(after[name], before[name]) for name in before)
        with pytest.raises(UserError, match=f"3 updates in a row.*{cause}"):
            stepper.step(6)
        assert_identical(trained_weights(context), after)
        assert all(weight.isfinite().all() for weight in after.values())


def test_reading_ahead_as_beside_a_gpu_gives_the_same_steps(values):
    chosen, readers = values({"train.steps": 3, "train.prompts_per_step": 3}, "papo", "smolvlm"), set()

    def ahead(context, _):
        context.feed.reads_ahead, group = True, context.data.train.group
        context.data.train.group = lambda index: readers.add(threading.current_thread().name) or group(index)

    assert_same_steps(take_steps(chosen, ahead), take_steps(chosen))
    assert any(name.startswith("swiftrl-feed") for name in readers)


def test_out_of_memory_halves_the_budget_and_gives_the_same_update(values):
    chosen, budgets = values({BUDGET: 128, "trainer.perception.coef": 0.5}, "papo", "smolvlm"), []

    def cramped(context, _):
        backward, calls = context.strategy.backward, itertools.count(1)

        def failing(loss, last):
            backward(loss, last)
            budgets.append(context.models.budget.limit)
            # Late enough that there are gradients and metrics to forget.
            if next(calls) in (2, 4):
                raise torch.OutOfMemoryError("out of memory")

        context.strategy.backward = failing

    assert_same_steps(take_steps(chosen, cramped), take_steps(chosen))
    assert budgets[:5] == [128, 128, 64, 64, 32]


def test_out_of_memory_in_a_pass_without_gradient_halves_the_budget_too(values):
    chosen, limits = values({BUDGET: 256, "trainer.kl_coef": 0.1}), []

    def cramped(context, _):
        def refuse(_, arguments):
            limits.append(context.models.budget.limit)
            if forward_tokens(arguments[0], shared=True) > 64:
                raise torch.OutOfMemoryError("out of memory")

        context.models.reference.forward.register_forward_pre_hook(refuse)

    assert_same_steps(take_steps(chosen, cramped), take_steps(chosen))
    assert list(dict.fromkeys(limits)) == [256, 128, 64]


@pytest.mark.parametrize(
    ("raised", "expected"), [(torch.OutOfMemoryError("full"), UserError), (RuntimeError("a bug"), RuntimeError)]
)
def test_an_update_that_never_fits_ends_the_run_and_other_errors_pass(values, raised, expected):
    def failing(*_):
        raise raised

    with pytest.raises(expected, match=r"gradient_checkpointing|a bug"):
        take_steps(values({BUDGET: 8}), lambda _, trainer: setattr(trainer, "loss", failing))


@pytest.mark.parametrize("method", ["begin_update", "step"])
def test_an_optimizer_that_does_not_fit_ends_the_run_with_what_to_change(values, method):
    def failing(*_, **__):
        raise torch.OutOfMemoryError("full")

    with pytest.raises(UserError, match="optimizer's state"):
        take_steps(values(), lambda context, _: setattr(context.strategy, method, failing))


def test_a_micro_batchs_graph_is_gone_before_the_next_is_built(values):
    outputs, alive = [], []

    def prepare(context, _):
        root = context.models.root
        root.register_forward_pre_hook(lambda *_: alive.append(sum(output() is not None for output in outputs)))
        root.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output.logprobs)))

    take_steps(values({BUDGET: 24}), prepare)
    assert len(alive) > 2 and not any(alive)


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["constant", "constant_with_warmup", "linear", "cosine", "inverse_sqrt"])
def test_schedules_are_those_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    name = "constant_with_warmup" if schedule == "constant" and warmup else schedule
    scheduler = transformers.get_scheduler(name, optimizer, warmup, 10)
    for step in range(1, 11):
        found = schedule_factor(OptimSettings(schedule=schedule, warmup_steps=warmup), step, 10)
        assert found == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(("ratio", "total", "warmup"), [(0.25, 10, 3), (0.07, 100, 7), (0.001, 10, 1), (0, 10, 0)])
def test_a_warmup_ratio_is_that_share_of_the_steps_rounded_up(ratio, total, warmup):
    by_ratio, by_steps = (
        [schedule_factor(OptimSettings(schedule="linear", **given), step, total) for step in range(1, 11)]
        for given in ({"warmup_ratio": ratio}, {"warmup_steps": warmup})
    )
    assert by_ratio == by_steps and by_ratio.index(1.0) == warmup


def test_the_schedule_advances_once_a_step_and_reaches_the_optimizer(values):
    rates = []

    def prepare(context, _):
        context.strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))

    steps = take_steps(values({"optim.schedule": "linear", "train.steps": 2, "train.passes": 2}), prepare)
    assert rates == [0.1, 0.1, 0.05, 0.05]
    assert [line["lr"] for line in steps.metrics] == [0.1, 0.05]


@pytest.mark.parametrize("frozen", [LORA, {"model.freeze_vision": True}])
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize(
    ("trainer", "changes", "runs"),
    [("grpo", {}, 1), ("papo", {}, 2), ("papo", {"trainer.perception.masked_grad": True}, 2)],
)
def test_a_frozen_tower_runs_once_a_prompt_a_step(tiny, tmp_path, trainer, changes, runs, family, frozen):
    """Counted over the sampler, the reference, `old` and two passes in split groups; twice with PAPO's mask."""
    images = []

    def count(context, _):
        reference = context.models.reference.forward
        for root in (context.models.root, *[reference] * isinstance(reference, torch.nn.Module)):
            for name, module in root.named_modules():
                if name.endswith(".vision_model"):
                    module.embeddings.register_forward_hook(lambda _, __, output: images.append(len(output)))
                elif name.endswith(".visual"):
                    module.register_forward_hook(
                        lambda _, __, k, ___: images.append(len(k["grid_thw"])), with_kwargs=True
                    )

    changes = changes | frozen | {"trainer.kl_coef": 0.1, "train.passes": 2, "train.steps": 2, BUDGET: 1}
    changes |= {"train.prompts_per_step": 2, "rollout.group_size": 2, "rollout.max_new_tokens": 2}
    take_steps(overrides(trainer, tiny(family), write_rows(tmp_path, prompt_rows(2, [1])), changes), count)
    assert sum(images) == 2 * 2 * runs
