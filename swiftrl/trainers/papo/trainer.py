"""Perception-Aware Policy Optimization (Wang et al. 2025): GRPO, plus a reward for depending on the image."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from swiftrl.config.methods import PapoSettings
from swiftrl.engine.context import Context
from swiftrl.engine.metrics import sum_and_count
from swiftrl.engine.protocol import Assessment, Loss, Measure
from swiftrl.groups import Group, Prompt
from swiftrl.groups.randomness import Purpose
from swiftrl.messages import log
from swiftrl.models.backbone import Output
from swiftrl.objectives.policy import K3_MAX, perception_kl
from swiftrl.trainers.base import lengths_of
from swiftrl.trainers.grpo import Grpo
from swiftrl.trainers.papo.self_check import SelfCheck
from swiftrl.trainers.perception.masked_grpo import MaskedGrpo


class Papo(MaskedGrpo[PapoSettings]):
    reuses_logprobs = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.perception = self.settings.perception
        self.check = SelfCheck(self.perception, context)
        if self.perception.masked_entropy_coef and not self.perception.masked_grad:
            log.info("masked_entropy_coef is in the logged loss but moves no weight, since masked_grad is false.")

    def annotate(self, groups: list[Group]) -> list[Group]:
        key = (Purpose.IMAGE_MASK, self.context.step)
        # The self-check must see an image before any mask is made of it.
        with self.masking_ahead([] if self.check.is_due(self.state) else groups, key):
            groups = super().annotate(groups)
            self.check.begin(self.state, groups, lambda group: self.mask(group, key))
            return self.with_masks(groups, key, score=not self.perception.masked_grad)

    def carries_loss(self, group: Group) -> bool:
        return bool(group.pictured) or super().carries_loss(group)

    def inputs(self, groups: list[Group]) -> list[Group]:
        twins = [_twin(group, group.masked_prompt) for group in groups if group.masked_prompt is not None]
        return groups + twins if self.perception.masked_grad else groups

    def loss(self, groups: list[Group], output: Output, totals: Mapping[str, float]) -> Loss:
        output, *twins = output.split([groups, *([twin] for twin in self.inputs(groups)[len(groups) :])])
        # A row without images stands in for its own masked pass, and `perception_losses` gives it no weight.
        parts = [own.logprobs.detach() for own in output.split([[group] for group in groups])]
        for index, group in enumerate(groups):
            if group.masked_prompt is not None:
                parts[index] = (
                    twins.pop(0).logprobs if self.perception.masked_grad else self.per_token([group], "masked")
                )
        masked_logprobs, weights = torch.cat(parts), self.token_weights(groups, totals)

        def papo_loss(output: Output, masked_logprobs: Tensor, coefs: tuple[float, float, float]) -> Loss:
            losses, metrics = self.token_losses(groups, output)
            extra, more = self.perception_losses(groups, output.logprobs, masked_logprobs, coefs)
            return Loss(((losses + extra) * weights).sum(), metrics | more)

        self.check.observe(output, masked_logprobs, papo_loss, lambda output: Grpo.loss(self, groups, output, totals))
        return papo_loss(output, masked_logprobs, self.coefficients())

    def perception_losses(
        self, groups: list[Group], logprobs: Tensor, masked_logprobs: Tensor, coefs: tuple[float, float, float]
    ) -> tuple[Tensor, dict[str, Measure]]:
        coef, entropy_coef, masked_entropy_coef = coefs
        pictured = self.pictured_tokens(groups).to(logprobs.device, non_blocking=True)
        kl = perception_kl(logprobs, masked_logprobs, self.perception.kl_max) * pictured
        losses = -coef * kl + entropy_coef * -logprobs + masked_entropy_coef * -masked_logprobs
        self.note(groups, kl.split(lengths_of(groups)))
        metrics: dict[str, Measure] = {
            "papo/perception_kl": (kl.sum(), pictured.sum()),
            "papo/clamped_fraction": ((kl >= min(self.perception.kl_max, K3_MAX)).sum(), pictured.sum()),
            "papo/masked_entropy": (-(masked_logprobs * pictured).sum(), pictured.sum()),
        }
        return losses * pictured, metrics

    def coefficients(self) -> tuple[float, float, float]:
        """This step's weights of the perception KL and of the two entropies."""
        p, progress = self.perception, (self.context.step - 1) / max(1, self.context.total_steps - 1)
        coef = p.coef if p.coef_final is None else p.coef + (p.coef_final - p.coef) * progress
        share = coef / p.coef if p.coef else 1.0
        return coef, p.entropy_coef * share, p.masked_entropy_coef * share

    def after_step(self, metrics: dict[str, float]) -> None:
        super().after_step(metrics)
        metrics["papo/coef"] = self.coefficients()[0]
        self.check.conclude(self.state, metrics)

    def assess_scored(self, groups: list[Group]) -> list[Assessment]:
        groups = self.with_masks(groups, (Purpose.EVAL_IMAGE_MASK,))
        pictured, kls = [group for group in groups if group.masked_prompt is not None], {}
        for group, output in zip(pictured, self.context.infer(pictured, self.request), strict=True):
            masked_logprobs = self.per_token([group], "masked").cpu()
            _, metrics = self.perception_losses([group], output.logprobs, masked_logprobs, (0.0, 0.0, 0.0))
            kls[group.position] = {"papo/perception_kl": sum_and_count(metrics["papo/perception_kl"])}
        return [replace(a, metrics={**a.metrics, **kls.get(a.position, {})}) for a in super().assess_scored(groups)]


def _twin(group: Group, prompt: Prompt) -> Group:
    responses = tuple(replace(response, observations=response.masked_observations) for response in group.responses)
    return replace(group, prompt=prompt, responses=responses)
