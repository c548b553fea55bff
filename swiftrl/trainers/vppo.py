"""Visually-Perceptive Policy Optimization (Huang et al. 2025): GRPO on the tokens that depend most on the image."""

from dataclasses import replace

import torch
from torch import Tensor

from swiftrl.config.methods import VppoSettings
from swiftrl.engine.protocol import Assessment, Measure
from swiftrl.groups import Group, Response
from swiftrl.groups.randomness import Purpose
from swiftrl.models.backbone import Output
from swiftrl.objectives.perception import advantage_scales, most_dependent
from swiftrl.objectives.policy import k3
from swiftrl.runs.records import Sample
from swiftrl.trainers.base import lengths_of
from swiftrl.trainers.perception.masked_grpo import MaskedGrpo


class Vppo(MaskedGrpo[VppoSettings]):
    reuses_logprobs = True

    def annotate(self, groups: list[Group]) -> list[Group]:
        with self.masking_ahead(groups, key := (Purpose.IMAGE_MASK, self.context.step)):
            groups = self.with_masks(super().annotate(groups), key)
        seen = self._dependence(groups)
        for dependence in seen.values():
            self.context.stats.add({"vppo/perception_kl": dependence})
        means = self.context.world.gather([float(dependence.double().mean()) for dependence in seen.values()])
        scales = advantage_scales(torch.tensor([u for rank in means for u in rank]), self.settings.advantage_floor)
        own_scales = dict(zip(seen, scales.split(list(map(len, means)))[self.context.world.rank], strict=True))

        def focused(response: Response) -> Response:
            if response not in seen or response.advantages is None:
                return response
            # A token with no advantage has no policy term, and still counts in the divisors.
            kept = most_dependent(seen[response], self.settings.token_share)
            changed = replace(response, advantages=response.advantages * own_scales[response] * kept)
            self.notes[changed] = self.notes[response]
            return changed

        return [replace(group, responses=tuple(map(focused, group.responses))) for group in groups]

    def _dependence(self, groups: list[Group]) -> dict[Response, Tensor]:
        """Collective. Each token's k3(old, masked), for the responses that saw an image."""
        groups = [group for group in groups if group.pictured]
        seen: dict[Response, Tensor] = {}
        # `old` serves where the step has it over the whole vocabulary, as `masked` is.
        pending = [g for g in groups if g.responses[0].old is None or g.responses[0].support is not None]
        with self.context.timer("old"):
            outputs = dict(zip(pending, self.context.infer(pending, self.request), strict=True))
        for group in groups:
            old = outputs[group].logprobs if group in outputs else self.per_token([group], "old").cpu()
            dependence = k3(old, self.per_token([group], "masked").cpu()) * self.pictured_tokens([group])
            self.note([group], dependence.split(lengths_of([group])))
            seen |= {r: self.notes[r] for r, saw in zip(group.responses, self.saw_images([group]), strict=True) if saw}
        return seen

    def carries_loss(self, group: Group) -> bool:
        return bool(group.pictured and self.settings.perception.entropy_coef) or super().carries_loss(group)

    def token_losses(self, groups: list[Group], output: Output) -> tuple[Tensor, dict[str, Measure]]:
        losses, metrics = super().token_losses(groups, output)
        pictured = self.pictured_tokens(groups).to(losses.device, non_blocking=True)
        return losses + self.settings.perception.entropy_coef * -output.logprobs * pictured, metrics

    def assess_scored(self, groups: list[Group]) -> list[Assessment]:
        groups = self.with_masks(groups, (Purpose.EVAL_IMAGE_MASK,))
        seen, assessments = self._dependence(groups), []
        for group, assessment in zip(groups, super().assess_scored(groups), strict=True):
            own = [value for response in group.responses if response in seen for value in seen[response].tolist()]
            metrics = {"vppo/perception_kl": (sum(own), len(own))} if own else {}
            assessments.append(replace(assessment, metrics={**assessment.metrics, **metrics}))
        return assessments

    def sample(self, group: Group, response: Response) -> Sample:
        """Its advantage is that of the tokens that were kept."""
        advantage = None if response.advantages is None else max(response.advantages.tolist(), key=abs)
        return replace(super().sample(group, response), advantage=advantage)
