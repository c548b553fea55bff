"""A trainer of your own: SimPO (Meng et al. 2024), preference training that needs no reference model.

swiftrl train plugins=examples/simpo.py trainer.name=simpo model=smolvlm_256m data=counting \
    model.lora.r=8 optim.lr=2e-4 train.steps=10 eval.max_rows=16
"""

from collections.abc import Mapping
from typing import ClassVar

import torch

import swiftrl


class SimpoSettings(swiftrl.TrainerSettings):
    """The `trainer.*` keys."""

    data_kind: ClassVar = "pairs"

    beta: float = 2.0
    margin: float = 0.5


class Simpo(swiftrl.Trainer[SimpoSettings]):
    def loss(self, groups: list[swiftrl.Group], output: swiftrl.Output, totals: Mapping[str, float]) -> swiftrl.Loss:
        # The log-probs are flat over the micro-batch, and a group's responses are (chosen, rejected).
        lengths = [len(response) for group in groups for response in group.responses]
        means = torch.stack([logprobs.mean() for logprobs in output.logprobs.split(lengths)])
        chosen, rejected = self.settings.beta * means.view(-1, 2).T
        losses = -torch.nn.functional.logsigmoid(chosen - rejected - self.settings.margin)
        # Divided by the whole update's count, so that micro-batches and processes do not change the result.
        return swiftrl.Loss(losses.sum() / totals["groups"], {"accuracy": chosen > rejected})


swiftrl.register_trainer("simpo", Simpo, SimpoSettings)
