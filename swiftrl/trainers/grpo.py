"""Group Relative Policy Optimization (Shao et al. 2024), with DAPO, GSPO, Dr. GRPO and CISPO as its settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from swiftrl.config.methods import DynamicSampling, GrpoSettings
from swiftrl.engine.context import Context
from swiftrl.engine.protocol import Loss, Measure
from swiftrl.groups import Group, Response
from swiftrl.messages import log
from swiftrl.models.backbone import Output
from swiftrl.objectives import policy
from swiftrl.objectives.advantages import all_equal, group_advantages
from swiftrl.objectives.segments import spread
from swiftrl.trainers.base import annotated, lengths_of, responses_of
from swiftrl.trainers.online import OnlineTrainer

S = TypeVar("S", bound=GrpoSettings)


class Grpo(OnlineTrainer[S]):
    reuses_logprobs = True
    """Spare the pass for `old` where the sampler has it, and leave it None where the update's own forward does.
    It holds only for a class that sets it itself, since a subclass may read `old`, or change what was sampled."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.request = replace(self.request, entropy_gradient=self.settings.entropy_bonus > 0)

    def collect(self, step: int) -> list[Group]:
        dynamic = self.settings.dynamic_sampling
        return super().collect(step) if dynamic is None else self._collect_varied(dynamic)

    def max_rollouts(self) -> int | None:
        return dynamic.max_rounds if (dynamic := self.settings.dynamic_sampling) else 1

    def _collect_varied(self, dynamic: DynamicSampling) -> list[Group]:
        """DAPO: keep only groups whose rewards differ, and draw more prompts until the step is full."""
        wanted = self.context.settings.train.prompts_per_step
        kept: list[Group] = []
        found = drawn = 0
        for draw in range(dynamic.max_rounds):
            # As many as should fill the step, at the rate seen so far.
            count = min(wanted, math.ceil((wanted - found) * drawn / found)) if found else wanted
            groups = self.roll_out(count, draw)
            varied, more = self.numbered([g for g in groups if not all_equal(_rewards(g, dynamic.reward))], found)
            kept += [group for group in varied if group.position < wanted]
            found, drawn = found + more, drawn + count
            if found >= wanted:
                break
        else:
            log.warning(
                "Step %d goes on with %d of %d groups after %d rounds of dynamic sampling.",
                self.context.step,
                found,
                wanted,
                dynamic.max_rounds,
            )
        self.context.stats.add({"groups/rounds": [draw + 1], "groups/surplus": [max(0, found - wanted)]})
        return kept

    def annotate(self, groups: list[Group]) -> list[Group]:
        groups = [
            annotated(g, advantages=spread(self.advantages(g), lengths_of([g]))) for g in super().annotate(groups)
        ]
        train = self.context.settings.train
        for group in groups:
            if not self.carries_loss(group):
                entropy = [r.sampler_entropy for r in group.responses if r.sampler_entropy is not None]
                self.context.stats.add({"entropy": torch.cat(entropy * train.passes)} if entropy else {})
                self.context.stats.add({"clip_fraction": (0, group.response_tokens * train.passes)})
        if train.passes == 1 and train.prompts_per_update in (None, train.prompts_per_step):
            return groups
        return self._with_old(groups)

    def _with_old(self, groups: list[Group]) -> list[Group]:
        """Collective."""
        train, reuses = self.context.settings.train, vars(type(self)).get("reuses_logprobs", False)
        trained, old = [group for group in groups if self.carries_loss(group)], {}
        if reuses and train.passes == 1 and train.prompts_per_update:
            # The first update runs on the weights that sampled.
            trained = [group for group in trained if group.position >= train.prompts_per_update]
        if reuses and self.rollouts.has_policy_logprobs:
            # The first group is left to measure the sampler's gap.
            old = {group: self.per_token([group], "sampler_logprobs").cpu() for group in trained if group.position > 0}
        pending = [group for group in trained if group not in old]
        with self.context.timer("old"):
            outputs = self.context.infer(pending, self.request)
        for group, output in zip(pending, outputs, strict=True):
            old[group] = output.support_logprobs
            self.context.stats.add({"rollout/logprob_gap": self.sampler_difference([group], old[group]).abs()})
        return [annotated(group, old=old[group]) if group in old else group for group in groups]

    def advantages(self, group: Group) -> Tensor:
        """One a response."""
        return torch.tensor(group_advantages(_rewards(group), self.settings.advantage))

    def carries_loss(self, group: Group) -> bool:
        # The first group always runs, so that every step measures the sampler's gap.
        other_terms = self.settings.kl_coef > 0 or self.settings.entropy_bonus > 0 or self.context.router_coef > 0
        return other_terms or group.position == 0 or not all_equal(_rewards(group))

    def counts(self, group: Group) -> Mapping[str, float]:
        return {**super().counts(group), "tokens": sum(len(r) for r in group.responses if self._is_trained(r))}

    def loss(self, groups: list[Group], output: Output, totals: Mapping[str, float]) -> Loss:
        losses, metrics = self.token_losses(groups, output)
        return Loss((losses * self.token_weights(groups, totals)).sum(), metrics)

    def token_losses(self, groups: list[Group], output: Output) -> tuple[Tensor, dict[str, Measure]]:
        settings, logprobs, advantages = self.settings, output.support_logprobs, self.per_token(groups, "advantages")
        metrics: dict[str, Measure] = {"entropy": output.entropy}
        if groups[0].responses[0].old is None:
            old = logprobs.detach()
            metrics["rollout/logprob_gap"] = self.sampler_difference(groups, old).abs()
        else:
            old = self.per_token(groups, "old")

        if settings.ratio == "sequence":
            ratio = policy.sequence_ratio(logprobs, old, lengths_of(groups))
        else:
            ratio = policy.token_ratio(logprobs, old)
        if settings.policy_loss == "cispo":
            losses = policy.cispo_loss(ratio, advantages, logprobs, settings.clip_high)
            metrics["clip_fraction"] = (ratio > 1 + settings.clip_high) & (advantages != 0)
        else:
            losses = policy.clipped_loss(ratio, advantages, settings.clip_low, settings.clip_high, settings.dual_clip)
            metrics["clip_fraction"] = policy.is_clipped(ratio, advantages, settings.clip_low, settings.clip_high)
        losses = losses * self.sampler_weights(groups, old)

        if settings.kl_coef:
            metrics["kl/ref"] = kl = policy.k3(output.logprobs, self.per_token(groups, "ref"))
            losses = losses + settings.kl_coef * kl
        if settings.entropy_bonus:
            losses = losses - settings.entropy_bonus * output.entropy
        return losses, metrics

    def token_weights(self, groups: Sequence[Group], totals: Mapping[str, float]) -> Tensor:
        lengths, longest = lengths_of(groups), self.context.settings.rollout.max_new_tokens
        weights = policy.token_weights(
            self.settings.aggregation, lengths, totals["tokens"], totals["responses"], longest
        )
        trained = spread(torch.tensor([self._is_trained(response) for response in responses_of(groups)]), lengths)
        return (weights * trained).to(self.context.world.device, non_blocking=True)

    def _is_trained(self, response: Response) -> bool:
        return not (self.settings.mask_truncated and response.truncated)


def _rewards(group: Group, name: str | None = None) -> list[float | None]:
    return [response.reward if name is None else response.reward_parts.get(name) for response in group.responses]
