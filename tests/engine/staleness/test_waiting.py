"""What goes on beside the update, and what becomes of it at a save, a signal or a failure."""

import os
import signal
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import swiftrl
from swiftrl.engine.step import Stepper
from swiftrl.messages import UserError
from swiftrl.rewards.registry import REGISTERED
from swiftrl.runs.paths import checkpoints
from tests.distributed.processes import PATIENCE
from tests.environments.calling import EXAMPLES, call, calling_model
from tests.rollout.vllm.serving import serving
from tests.rollout.vllm.stand_ins import Replica
from tests.training import (
    assert_identical,
    final_weights,
    overrides,
    prompt_rows,
    samples,
    step_metrics,
    take_steps,
    train,
    varied,
    write_rows,
)

SMALL = {"rollout.group_size": 2, "rollout.max_new_tokens": 3, "train.prompts_per_step": 2, "train.steps": 3}
slow = pytest.mark.slow
CALLS = Counter()
"""Of the reward. What its closure holds would be a part of the run's identity."""


@pytest.fixture
def job(tiny, tmp_path):
    """`job(reward, changes)` gives the settings of three small steps with staleness 1."""
    data = write_rows(tmp_path, prompt_rows(6))
    CALLS.clear()

    def values(reward=varied, changes=None):
        swiftrl.register_reward("mine", reward)
        own = {"rewards.varied.fn": "mine", "rollout.staleness": 1}
        return overrides("grpo", tiny("llama"), data, SMALL | own | (changes or {}))

    with mock.patch.dict(REGISTERED):
        yield values


def saved(run):
    return [folder.name for folder in checkpoints(run)]


def results(run):
    varying = ("time/", "memory/", "throughput/", "tokens_per_second")
    lines = [
        {name: value for name, value in line.items() if not name.startswith(varying)} for line in step_metrics(run)
    ]
    return lines, [samples(run, line["step"]) for line in lines]


def assert_same_run(run, unbroken):
    assert results(run) == results(unbroken)
    assert_identical(final_weights(run), final_weights(unbroken))


def test_rewards_and_a_server_work_during_the_update(job, tiny):
    """Each side waits for the other, so work that is done in turn never gets past this."""
    meeting, replica = threading.Barrier(2, timeout=PATIENCE), Replica(tiny("llama"))
    complete, met = replica.complete, []

    def meet(what):
        if what not in met:
            met.append(what)
            meeting.wait()

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            meet("reward")
        return varied(completion_ids)

    def completing(*request):
        if len(replica.requests) == 4:
            meet("server")
        return complete(*request)

    def prepare(context, trainer):
        trainer.before_update = lambda groups: context.step == 1 and [meeting.wait() for _ in range(others)]

    replica.complete, others = completing, 2
    with serving(replica) as (_, chosen):
        take_steps(job(reward, chosen), prepare)
    assert met == ["server", "reward"]
    met, others = [], 1
    take_steps(job(reward), prepare)
    assert met == ["reward"]


@pytest.mark.parametrize("later", [{"rewards.extra.fn": "hundred"}, {}], ids=["corrected", "taken out"])
def test_waiting_rollouts_are_scored_by_the_rewards_that_a_run_resumes_with(job, tmp_path, later):
    swiftrl.register_reward("one", lambda completions: [1] * len(completions))
    swiftrl.register_reward("hundred", lambda completions: [100] * len(completions))
    train(tmp_path / "run", job(changes={"rewards.extra.fn": "one", "train.steps": 1}))
    run = train(tmp_path / "run", job(changes=later | {"train.steps": 2, "train.allow_changes": True}))
    second = step_metrics(run)[1]
    assert second["reward/mean"] == pytest.approx(second["reward/varied"] + 100 * len(later))


def test_an_extended_run_is_the_longer_one_and_no_group_is_graded_twice(job, tmp_path):
    def counted(completion_ids, answer, trainer_state, log_metric):
        CALLS[trainer_state.global_step + 1, answer[0]] += 1
        log_metric("for_step", trainer_state.global_step + 1)
        return varied(completion_ids)

    values, run = job(counted, {"rollout.staleness": 2, "rollout.top_k": 20, "train.steps": 4}), tmp_path / "run"
    train(run, values | {"train.steps": 1})
    assert {step for step, _ in CALLS} == {1}
    stopper = mock.Mock(on_save=lambda *_: signal.raise_signal(signal.SIGTERM))
    with mock.patch("swiftrl.engine.loop.CALLBACKS", [stopper]), pytest.raises(SystemExit):
        train(run, values | {"train.save_every": 2})
    assert saved(run)[-1] == "step-2"
    train(run, values)
    assert list(CALLS.values()) == [1] * 8
    assert [line["for_step"] for line in step_metrics(run)] == [1, 2, 3, 4]
    assert {file.suffix for file in checkpoints(run)[-1].iterdir()} == {".json", ".safetensors"}
    assert_same_run(run, train(tmp_path / "unbroken", values))


@pytest.mark.parametrize("how", ["failure", *(pytest.param(how, marks=slow) for how in ("signal", "timeout"))])
def test_a_reward_that_does_not_answer_is_asked_again_by_the_resumed_run(job, tmp_path, monkeypatch, how):
    over, step = threading.Event(), Stepper.step
    monkeypatch.setenv("TEST_OUTAGE", how)

    def shaky(completion_ids, answer):
        if "TEST_OUTAGE" in os.environ and answer[0] == "5":  # The second group of step 3.
            1 / 0 if how == "failure" else over.wait(PATIENCE)
        else:
            CALLS[answer[0]] += 1
        return varied(completion_ids)

    def interrupted(self, number):
        if "TEST_OUTAGE" in os.environ and number == 3:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        return step(self, number)

    if how == "signal":
        monkeypatch.setattr(Stepper, "step", interrupted)
    values, run = job(shaky, {"rewards.varied.timeout": 2 if how == "timeout" else None}), tmp_path / "run"
    named = {"failure": "ZeroDivisionError", "signal": "130", "timeout": "took over 2 s"}[how]
    with pytest.raises((UserError, SystemExit), match=named):
        train(run, values)
    assert saved(run) == ["step-2"]
    monkeypatch.delenv("TEST_OUTAGE")
    train(run, values)
    assert list(CALLS.values()) == [1] * 6
    over.set()
    assert_same_run(run, train(tmp_path / "unbroken", values))


@pytest.mark.parametrize(("after", "lags"), [(0, [0, 1, 1, 0, 0]), pytest.param(2, [0, 1, 1, 1, 2], marks=slow)])
def test_a_changed_lag_begins_with_the_rollouts_that_wait(job, tmp_path, after, lags):
    run = train(tmp_path / "run", job(changes={"train.steps": 2}))
    changed = job(changes={"train.steps": 5, "rollout.staleness": after})
    with pytest.raises(UserError, match=r"rollout\.staleness"):
        train(run, changed)
    train(run, changed | {"train.allow_changes": True})
    assert [line["rollout/staleness"] for line in step_metrics(run)] == lags
    assert [line["row"] for step in range(1, 6) for line in samples(run, step)[::2]] == [*range(6), *range(4)]


@pytest.mark.parametrize(
    ("how", "changes"),
    [("dies", {}), ("hangs", {}), pytest.param("dies", {"train.passes": 2, "train.save_every": 1}, marks=slow)],
)
def test_a_server_that_fails_during_an_update_leaves_a_run_that_resumes(job, tiny, tmp_path, how, changes):
    replica, run, over, once = Replica(tiny("llama")), tmp_path / "run", threading.Event(), threading.Lock()

    def failing(**body):
        if len(replica.requests) < 8:
            return generate(**body)
        if how == "hangs":
            if once.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            assert over.wait(PATIENCE)
        raise ConnectionAbortedError  # An error in its handler closes the connection, as its death would.

    with serving(replica) as (server, chosen):
        values, route = job(changes=chosen | changes), "POST /inference/v1/generate"
        generate, server.routes[route] = server.routes[route], failing
        named = r"The vLLM server at .* cannot be reached" if how == "dies" else "130"
        with pytest.raises((UserError, SystemExit), match=named):
            train(run, values)
        assert saved(run) == ["step-1"]
        over.set()
        server.routes[route] = generate
        assert_same_run(train(run, values), train(tmp_path / "unbroken", values))


@slow
def test_named_sets_keep_their_own_rewards_through_a_checkpoint(job, tiny, tmp_path):
    data = write_rows(tmp_path, prompt_rows(2, [1]), "pictured")
    sets = {"both": {"path": data, "weight": 3}, "one": {"path": data, "weight": 1, "rewards": ["varied"]}}
    changes = {"trainer.name": "vppo", "model.path": tiny("qwen2_5_vl"), "data.train": sets}
    values = job(changes=changes | {"rewards.other.fn": "mine", "train.prompts_per_step": 4, "train.steps": 2})
    train(tmp_path / "run", values | {"train.steps": 1})
    run = train(tmp_path / "run", values)
    assert_same_run(run, train(tmp_path / "unbroken", values))
    assert Counter(len(line["rewards"]) for line in samples(run, 2)) == {2: 6, 1: 2}


def counted_up(environments, answer, completion_ids):
    assert {environment.target for environment in environments} == {int(answer[0])}, "they have been reset"
    return [environment.count + noise for environment, noise in zip(environments, varied(completion_ids), strict=True)]


@slow
@pytest.mark.parametrize("where", ["builtin", "server"])
def test_episodes_with_images_resume_and_rewards_see_their_own_environments(job, tiny, tmp_path, where):
    turns = [call("increment", step=1), call("zoom", x=10, y=80), "I am done."]
    model = calling_model(tiny, "qwen2_5_vl", tmp_path / "model", turns)
    data = write_rows(tmp_path, prompt_rows(6, [1]), "pictured")
    changes = {"trainer.name": "papo", "model.path": model, "data.train": data, "model.freeze_vision": True}
    changes |= {"environment": {"tools": ["zoom"], "factory": f"{EXAMPLES}:Counter", "max_turns": 3}}
    changes |= {"rollout.max_new_tokens": 8, "rollout.group_size": 3, "optim.lr": 0.01, "train.steps": 2}
    with serving(Replica(model)) as (_, chosen):
        values = job(counted_up, changes | (chosen if where == "server" else {}))
        train(tmp_path / "run", values | {"train.steps": 1})
        run = train(tmp_path / "run", values)
        assert_same_run(run, train(tmp_path / "unbroken", values))
    assert any("zoom" in str(line["messages"]) for line in samples(run, 2))


def test_a_reward_with_alarms_stays_on_the_main_thread(job, caplog):
    steps = take_steps(job(changes={"rewards.varied.fn": "tests.engine.staleness.alarmed:score"}))
    assert all(r.reward == r.ids.sum() % 3 for group in steps.groups for r in group.responses)
    assert "stays on the main thread" in caplog.text


def test_a_reward_that_changes_directory_does_not_move_the_update(job, tmp_path, monkeypatch):
    moved, seen, looked = threading.Event(), [], threading.Event()

    def wandering(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            os.chdir("/")
            moved.set()
            assert looked.wait(PATIENCE)
        return varied(completion_ids)

    def look(groups):
        moved.wait(PATIENCE)
        seen.append(Path.cwd())
        looked.set()

    monkeypatch.chdir(tmp_path)
    take_steps(job(wandering, {"train.steps": 2}), lambda _, trainer: setattr(trainer, "before_update", look))
    assert seen == [tmp_path] * 2
