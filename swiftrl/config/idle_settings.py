"""Settings that the other settings leave without effect. A run names them, and goes on."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from swiftrl.config.job import Job
from swiftrl.config.methods import (
    DpoSettings,
    GrpoSettings,
    PapoSettings,
    PpoSettings,
    RmSettings,
    VppoSettings,
    teacher_of,
)
from swiftrl.config.settings import Settings
from swiftrl.messages import log

Idle = tuple[str, str]
"""Keys, separated by spaces and with * for any text; and why they have no effect."""


def warn_of_idle_settings(job: Job) -> None:
    warn_if_given(job.given, idle_in_training(job.settings))
    for warning in _futile(job.settings):
        log.warning(warning)


def warn_if_given(given: Iterable[str], findings: Iterable[Idle]) -> None:
    """Each key is named once, with the first reason that is found for it."""
    unnamed = list(given)
    for patterns, reason in findings:
        if keys := [key for key in unnamed if any(fnmatchcase(key, pattern) for pattern in patterns.split())]:
            log.warning(f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}.")
            unnamed = [key for key in unnamed if key not in keys]


def idle_in_training(settings: Settings) -> Iterator[Idle]:
    for rules in (_evaluation, _sampling, _environment, _engine, _updates, _method, _others):
        yield from rules(settings)


def idle_in_evaluation(settings: Settings) -> Iterator[Idle]:
    # These methods' divergences are taken at the rollout's temperature.
    measures_divergence = teacher_of(settings.trainer) is not None or isinstance(settings.trainer, PapoSettings)
    keys = "rollout.group_size" + " rollout.temperature" * (not measures_divergence)
    yield keys, "an evaluation samples with eval.samples and eval.temperature"
    yield "rollout.staleness", "an evaluation samples with the model that it is given"
    keys = "optim.* log.* train.steps train.epochs train.passes train.*_every* train.keep_* train.best.*"
    yield keys, "nothing is trained"
    if settings.eval.temperature == 0:
        yield "rollout.top_? eval.top_?", "eval.temperature is 0"
    yield from _replaced_in_evaluation(settings)
    for rules in (_sampling, _environment, _engine, _method, _others):
        yield from rules(settings)


def _is_online(settings: Settings) -> bool:
    return settings.trainer.data_kind == "prompts"


def samples_responses(settings: Settings) -> bool:
    in_evaluation = settings.has_rewards and settings.data.eval and not isinstance(settings.trainer, RmSettings)
    return _is_online(settings) or bool(in_evaluation)


def _evaluation(settings: Settings) -> Iterator[Idle]:
    if not settings.data.eval:
        yield "eval.* train.eval_every trainer.calibration_*", "data.eval is not set, so nothing is evaluated"
    elif settings.train.eval_every is None:
        yield "train.best.patience", "train.eval_every is null, so only the start and the end are evaluated"


def _sampling(settings: Settings) -> Iterator[Idle]:
    name, rollout = settings.trainer.name, settings.rollout
    if not samples_responses(settings):
        yield (
            "rollout.* eval.samples eval.temperature eval.top_? eval.max_new_tokens",
            f"this {name} run samples no responses",
        )
    elif not _is_online(settings):
        keys = "rollout.group_size rollout.temperature rollout.replay_mask"
        yield keys, f"{name} samples only to evaluate, with eval.samples and eval.temperature"
        if settings.eval.temperature == 0:
            yield "rollout.top_?", f"{name} samples only to evaluate, and eval.temperature is 0"
        yield from _replaced_in_evaluation(settings)
    else:
        yield "data.max_response_tokens data.pad_score", f"{name} samples its responses, and reads none from the data"
    if rollout.top_k == 1:
        yield "rollout.top_p rollout.temperature", "rollout.top_k=1 always takes the likeliest token"
    if settings.eval.temperature == 0:
        yield "eval.top_?", "eval.temperature is 0"
    if settings.eval_rollout.top_k == 1:
        key = "eval.top_k" if settings.eval.top_k else "rollout.top_k"
        yield "eval.top_p eval.temperature", f"{key}=1 always takes the likeliest token"
    if rollout.top_p == 1 and not rollout.top_k:
        yield "rollout.replay_mask", "neither rollout.top_p nor rollout.top_k rules out a token"


def _replaced_in_evaluation(settings: Settings) -> Iterator[Idle]:
    """For a job that samples only to evaluate."""
    overlong = any((reward.fn or name) == "overlong" for name, reward in settings.rewards.items())
    for key in ("top_p", "top_k", *["max_new_tokens"] * (not overlong)):
        if getattr(settings.eval, key) is not None:
            yield f"rollout.{key}", f"an evaluation samples with eval.{key}"


def _environment(settings: Settings) -> Iterator[Idle]:
    environment = settings.environment
    limits = "environment.max_* environment.timeout environment.concurrency"
    if not samples_responses(settings):
        schemas = ", and takes only the tools' schemas" if environment.tools or environment.factory else ""
        yield f"environment.interaction {limits}", f"this {settings.trainer.name} run samples no episodes{schemas}"
    elif not environment.is_set:
        yield limits, "none of environment.tools, environment.factory and environment.interaction is set"
    elif environment.max_turns == 1:
        keys = "environment.interaction" + " environment.max_observation_tokens" * (not environment.factory)
        yield keys, "environment.max_turns is 1, so no turn is answered"


def _engine(settings: Settings) -> Iterator[Idle]:
    if settings.rollout.engine == "builtin":
        keys = "rollout.vllm.*" + " trainer.sampler_correction" * (not settings.rollout.staleness)
        yield keys, "rollout.engine is builtin, not vllm"
        return
    yield "rollout.max_rows", "rollout.engine is vllm, which makes its own batches"
    yield "rollout.cuda_graphs", "rollout.engine is vllm, which has its own (enforce_eager)"
    if settings.rollout.vllm.mode == "colocate":
        yield "rollout.vllm.url rollout.vllm.timeout", "rollout.vllm.mode is colocate, not server"
    else:
        keys = "rollout.vllm.gpu_memory_utilization rollout.vllm.tensor_parallel_size rollout.vllm.sleep"
        yield keys, "rollout.vllm.mode is server, whose engine `vllm serve` sets up"


def _updates(settings: Settings) -> Iterator[Idle]:
    train, optim = settings.train, settings.optim
    if train.steps:
        yield (
            "train.epochs",
            f"train.steps={train.steps} sets the run's length. Set train.steps=null to count epochs",
        )
    if optim.name == "sgd":
        yield "optim.betas optim.eps", "optim.name is sgd"
    if optim.schedule == "constant_with_warmup" and not (optim.warmup_steps or optim.warmup_ratio):
        yield "optim.schedule", "optim.warmup_steps is 0"
    # A plugin's loss may have another use for these keys.
    is_ours = type(settings.trainer) in (GrpoSettings, PapoSettings, PpoSettings, VppoSettings)
    if is_ours and train.passes == 1 and train.prompts_per_update in (None, train.prompts_per_step):
        yield (
            "trainer.clip_* trainer.dual_clip trainer.value_clip trainer.ratio trainer.policy_loss",
            "a step has one update, so the ratio is always 1. Raise train.passes, or lower train.prompts_per_update",
        )


def _method(settings: Settings) -> Iterator[Idle]:
    trainer = settings.trainer
    if isinstance(trainer, GrpoSettings) and trainer.policy_loss == "cispo":
        yield "trainer.clip_low trainer.dual_clip", "trainer.policy_loss=cispo clips only above"
    if isinstance(trainer, PapoSettings | VppoSettings) and trainer.perception.mask == "pixel":
        yield "trainer.perception.patch_size", "trainer.perception.mask is pixel"
    if isinstance(trainer, PapoSettings):
        if not (trainer.perception.coef or trainer.perception.coef_final):
            yield "trainer.perception.kl_max", "trainer.perception.coef is 0, so the perception KL is only logged"
        if not trainer.perception.masked_grad:
            yield "trainer.perception.masked_entropy_coef", "without trainer.perception.masked_grad it has no gradient"
    if isinstance(trainer, PpoSettings):
        if trainer.gamma == 0:
            yield "trainer.lam", "trainer.gamma is 0"
        if trainer.value_coef == 0:
            yield "trainer.value_clip trainer.critic.lr", "trainer.value_coef is 0, so the critic is not trained"
    if isinstance(trainer, DpoSettings):
        if trainer.f_divergence != "alpha_divergence":
            yield "trainer.f_alpha", "trainer.f_divergence is not alpha_divergence"
        if not trainer.loss_weights.get("discopop"):
            yield "trainer.discopop_tau", "trainer.loss is not discopop"
    if isinstance(trainer, RmSettings):
        if trainer.lm_coef == 0:
            yield "trainer.lm_threshold trainer.lm_scale", "trainer.lm_coef is 0"
        elif trainer.lm_scale and trainer.lm_threshold >= 1:
            yield "trainer.lm_coef", "no scaled score is above trainer.lm_threshold. Set that below 1"


def _others(settings: Settings) -> Iterator[Idle]:
    model = settings.model
    yield "data.train.*.group", "only the sets of data.eval are averaged by group"
    yield "data.eval.*.weight", "every row of an evaluation set is scored once, and the sets' mean is a plain one"
    if not samples_responses(settings):
        yield "data.*.*.rewards", f"this {settings.trainer.name} run scores no responses"
    for name, reward in settings.rewards.items():
        if reward.model:
            keys = (f"rewards.{name}.{key}" for key in ("args.*", "timeout", "retries", "concurrency", "on_error"))
            yield " ".join(keys), f"rewards.{name} is a model, not a function"
        elif (reward.fn or name) == "format" and reward.args.get("pattern"):
            yield f"rewards.{name}.args.think rewards.{name}.args.mark", f"rewards.{name}.args.pattern replaces both"
        elif (reward.fn or name) == "overlong" and type(limit := reward.args.get("limit")) is int:
            buffer = reward.args.get("buffer", max(1, limit // 5))
            if type(buffer) is int and limit - buffer >= settings.rollout.max_new_tokens:
                yield (
                    f"rewards.{name}.args.*",
                    f"the penalty starts at {limit - buffer} tokens, past rollout.max_new_tokens",
                )
    if model.lora and model.lora.targets is None:
        yield "model.freeze_vision", "LoRA leaves the vision tower fixed, unless model.lora.targets names it"
    if settings.launch.nodes == 1 and "SLURM_JOB_ID" not in os.environ:
        yield "launch.address", "launch.nodes is 1"
    if settings.requires and settings.requires.model != model.path:
        yield "requires.*", "requires.model is not model.path"


def _futile(settings: Settings) -> Iterator[str]:
    """Settings under which the run does not learn what they promise. These are said whoever set them."""
    trainer, rollout = settings.trainer, settings.rollout
    if settings.rewards and not _is_online(settings):
        keys = ", ".join(f"rewards.{name}" for name in settings.rewards)
        scores = "; they only score the evaluation's samples" if samples_responses(settings) else ""
        yield f"{keys}: no effect on training, since {trainer.name} learns from the data's responses{scores}."
    for entry in settings.data.sets("train") if _is_online(settings) and not settings.environment.factory else ():
        if entry.own.rewards and not any(settings.rewards[name].weight for name in entry.own.rewards):
            yield f"Each of {entry.title}.rewards has weight 0, so no reward is trained on there."
    if sets := settings.data.sets():
        for name in (name for name in settings.rewards if not any(entry.takes_reward(name) for entry in sets)):
            yield f"rewards.{name} has no effect: no set has it among its rewards."
    if settings.optim.lr == 0:
        yield "optim.lr is 0, so training has no effect on the policy's weights."
    if _is_online(settings) and rollout.top_k == 1 and not trainer.rewards_optional:
        yield (
            "rollout.top_k=1 makes all of a prompt's responses the same, so the rewards have no effect on them. "
            "Raise it, or set it to 0."
        )
    if samples_responses(settings) and settings.environment.tools and settings.environment.max_turns == 1:
        yield "environment.max_turns is 1, so no call is run, and environment.tools has no effect. Raise it."
    if isinstance(trainer, GrpoSettings) and trainer.mask_truncated and rollout.ignore_eos and not rollout.stop:
        yield "rollout.ignore_eos truncates every response, so under trainer.mask_truncated training has no effect."
    if isinstance(trainer, DpoSettings) and not any(trainer.loss_weights.values()) and not trainer.nll_coef:
        yield "Every weight in trainer.loss is 0, so training has no effect."
