"""Sampling responses and scoring them, with whichever engine the settings name."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from swiftrl.config.sections.rollout import RolloutSettings
from swiftrl.config.settings import Settings
from swiftrl.engine.metrics import Timer
from swiftrl.engine.models import Models
from swiftrl.engine.stopping.signals import StopSignal
from swiftrl.environments.runner import EpisodeRunner
from swiftrl.groups import Group
from swiftrl.groups.randomness import Purpose
from swiftrl.messages import UserError
from swiftrl.models.load import lora
from swiftrl.models.load.compat import stored_buffers
from swiftrl.rewards.reward_model import RewardModel
from swiftrl.rewards.scorer import GroupGrades, ScoredGroups, Scorer, scored_by
from swiftrl.rollout.interface import Episode, RolloutEngine, SamplingOptions
from swiftrl.rollout.sampler import Sampler, step_graph, stop_tokens
from swiftrl.rollout.vllm.engine import VllmEngine


def _sampling_options(rollout: RolloutSettings, key: tuple[int, ...] = ()) -> SamplingOptions:
    drawing = rollout.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p", "ignore_eos", "stop"})
    return SamplingOptions(samples=rollout.group_size, key=key, **drawing)


class Rollouts:
    def __init__(
        self, settings: Settings, models: Models, stop: StopSignal, timer: Timer, episodes: EpisodeRunner | None = None
    ) -> None:
        self.settings, self.models, self.stop, self.timer, self.episodes = settings, models, stop, timer, episodes
        self._model_scores: dict[str, list[list[float]]] = {}
        remote = settings.model.trust_remote_code
        self._reward_models = {
            name: RewardModel(reward.model, models.strategy, models.budget, remote, f"rewards.{name}.model")
            for name, reward in settings.rewards.items()
            if reward.model
        }
        self.scorer = Scorer(settings, {name: partial(self._scores_of, name) for name in self._reward_models})
        self.engine = self._engine()
        rollout = settings.rollout
        sampling = _sampling_options(rollout)
        replay = sampling.truncates and rollout.replay_mask is not False
        if replay and not self.engine.reports_support(sampling):
            if rollout.replay_mask is True:
                raise UserError(
                    "rollout.replay_mask=true, but vLLM cannot report supports here. Set it to auto or false."
                )
            replay = False
        self.sampling = replace(sampling, record_support=replay)
        self.on_server = rollout.engine == "vllm" and rollout.vllm.mode == "server"
        self.staleness = 0
        """The steps that have moved the weights since the present step's responses were sampled."""
        self.begun: ScoredGroups | None = None
        """Under `rollout.staleness`, what a step's first rollout gave."""

    @property
    def kept_mass(self) -> float:
        """The least share of the distribution that the sampler's log-probs may be normalised over, beyond ours."""
        if self.settings.rollout.engine == "builtin" or self.sampling.record_support:
            return 1.0
        return 0.0 if self.sampling.top_k else self.sampling.top_p

    @property
    def has_policy_logprobs(self) -> bool:
        """Whether `sampler_logprobs` are the present policy's, to float32's rounding."""
        shared = isinstance(self.engine, Sampler) and self.engine.backbone.family is not None
        # Slow tools change the sampler's batches, whose rounding must then not reach the weights.
        return shared and self.models.strategy.dtype == torch.float32 and not (self.staleness or self.episodes)

    def for_training(self, groups: Sequence[Group], step: int, total_steps: int, draw: int = 0) -> ScoredGroups:
        """Collective. `draw` numbers the rollouts of one step, which may meet a row twice."""
        return self._scored(groups, self.training_options(step, draw), step, total_steps)

    def training_options(self, step: int, draw: int = 0) -> SamplingOptions:
        return replace(self.sampling, key=(self.settings.seed, Purpose.SAMPLE, step, draw))

    def take_begun(self) -> ScoredGroups | None:
        begun, self.begun = self.begun, None
        return begun

    def for_evaluation(self, groups: Sequence[Group], step: int, total_steps: int) -> ScoredGroups:
        """Collective. Every evaluation uses the same draws, so that what differs between two is the model."""
        sampling = _sampling_options(self.settings.eval_rollout, key=(self.settings.seed, Purpose.EVAL_SAMPLE))
        return self._scored(groups, sampling, step, total_steps)

    def sync_server(self) -> None:
        """Collective. Until the weights next change, `sample` then makes no collective call of its own."""
        assert isinstance(self.engine, VllmEngine)
        self.engine.sync()

    def sample(self, groups: Sequence[Group], sampling: SamplingOptions, interruptible: bool = True) -> list[Group]:
        """The groups with responses. Being interruptible is collective, and for the main thread."""
        section = self.stop.interruptible if interruptible else nullcontext

        def sampled(groups: Sequence[Group], episodes: Sequence[Sequence[Episode]] | None = None) -> list[Group]:
            with nullcontext() if isinstance(self.engine, Sampler) else section():
                found = self.engine.sample(groups, sampling, episodes)
            decode = self.models.encoder.decode
            return [
                replace(group, responses=tuple(replace(response, text=decode(response.ids)) for response in responses))
                for group, responses in zip(groups, found, strict=True)
            ]

        if (runner := self.episodes) is None:
            return sampled(groups)
        before = runner.services.caller.seconds
        with runner.guarded():
            with section():
                groups, episodes = runner.start(groups, sampling.samples)
            groups = sampled(groups, episodes)
            with section():
                groups = runner.finish(groups, episodes)
        self.timer.seconds["tools"] += runner.services.caller.seconds - before
        return groups

    def score(
        self, groups: Sequence[Group], step: int, total_steps: int, grades: Sequence[GroupGrades] | None = None
    ) -> ScoredGroups:
        """Collective. `grades` are those that the reward functions have already given."""
        with self.timer("vision"):
            groups = self.models.encode(groups)
        with self.timer("reward"):
            # Reward models make collective calls, so they run ahead of the part that a signal may break off.
            self._model_scores = {
                name: model.score_groups(scored_by(name, groups)) for name, model in self._reward_models.items()
            }
            with self.stop.interruptible():
                scored = self.scorer.score(groups, step, total_steps, grades)
        return scored

    def close(self) -> None:
        self.engine.close()
        self.scorer.close()
        if self.episodes is not None:
            self.episodes.close()

    def _scored(self, groups: Sequence[Group], sampling: SamplingOptions, step: int, total_steps: int) -> ScoredGroups:
        with self.timer("rollout"):
            groups = self.sample(groups, sampling)
        return self.score(groups, step, total_steps)

    def _scores_of(self, name: str, groups: Sequence[Group]) -> list[list[float]]:
        return self._model_scores[name]

    def _engine(self) -> RolloutEngine:
        models, strategy = self.models, self.models.strategy
        backbone, encoder = models.policy.backbone, models.encoder
        stop_ids = stop_tokens(backbone.model, encoder.tokenizer)
        if self.episodes is not None:
            self.episodes.services.stop_ids = stop_ids
        if self.settings.rollout.engine == "builtin":
            tokens, rows = (encoder.tokenizer, stop_ids, encoder.banned_ids), self.settings.rollout.max_rows
            graph = step_graph(backbone, strategy) if self.settings.rollout.cuda_graphs else None
            return Sampler(backbone, strategy, models.budget, *tokens, rows, self.stop.interruptible, graph)

        from swiftrl.rollout.vllm import make_vllm_engine

        def weights() -> Iterator[tuple[str, Tensor]]:
            yield from lora.merged_weights(backbone.model, strategy.whole_weights(backbone.model))
            yield from stored_buffers(backbone.model)

        base = models.policy.source.base
        return make_vllm_engine(
            self.settings, strategy.world, encoder, weights, stop_ids, base, strategy.dtype, self.stop.critical_section
        )
