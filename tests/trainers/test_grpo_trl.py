"""Two passes over one rollout, against the loss of TRL's own GRPOTrainer on the same samples."""

import os
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from tests import plain
from tests.training import assert_close, overrides, prompt_rows, take_steps, uneven, varied, write_rows

# Large enough that clipping acts, and small enough that k3 stays below its cap, which TRL does not have.
LR, TEMPERATURE, LONGEST = 0.15, 0.8, 6
VARIANTS = {
    "grpo": ({"aggregation": "sequence", "kl_coef": 0.2}, {"loss_type": "grpo", "beta": 0.2}),
    "dapo": ({"clip_low": 0.1, "clip_high": 0.28}, {"loss_type": "dapo", "epsilon": 0.1, "epsilon_high": 0.28}),
    "gspo": (
        {"ratio": "sequence", "aggregation": "sequence"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    "dr_grpo": ({"advantage": "mean", "aggregation": "constant"}, {"loss_type": "dr_grpo"}),
    # TRL's epsilon_high is here the cap itself.
    "cispo": ({"policy_loss": "cispo", "clip_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
}


@pytest.fixture
def trl_trainer(tmp_path):
    def build(folder, **options):
        options = {"beta": 0.0, "use_bias_correction_kl": False, "temperature": TEMPERATURE} | options
        options |= {"use_cpu": True, "bf16": False, "report_to": "none"}
        options |= {"max_completion_length": LONGEST, "num_generations": 4, "per_device_train_batch_size": 16}
        rows = Dataset.from_dict({"prompt": ["hello"] * 4})
        trainer = GRPOTrainer(folder, varied, GRPOConfig(str(tmp_path / "trl"), **options), rows)
        trainer.current_gradient_accumulation_steps = 1
        trainer.model.train()
        return trainer

    with mock.patch.dict(os.environ):
        yield build
    AcceleratorState._reset_state(reset_partial_state=True)


def trl_inputs(groups, model, centred):
    inputs, pairs = {}, [(group.prompt.ids, response.ids) for group in groups for response in group.responses]
    for name, side, rows in zip(("prompt", "completion"), ("left", "right"), zip(*pairs, strict=True), strict=True):
        inputs[f"{name}_ids"] = pad_sequence(rows, batch_first=True, padding_side=side)
        inputs[f"{name}_mask"] = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side=side)
    rewards = torch.tensor([[response.reward for response in group.responses] for group in groups])
    inputs["advantages"] = (rewards - rewards.mean(1, keepdim=True)).flatten() if centred else plain.advantages(groups)
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    start = pad_sequence(plain.logprobs(model, groups, TEMPERATURE), batch_first=True).detach()
    return inputs | {"old_per_token_logps": start, "ref_per_token_logps": start}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_and_the_update_equal_trls(tiny, tmp_path, trl_trainer, variant):
    (ours, theirs), folder = VARIANTS[variant], uneven(tiny, "qwen2")
    lr = 10 * LR if variant == "dr_grpo" else LR
    changes = {f"trainer.{key}": value for key, value in ours.items()}
    changes |= {"optim.lr": lr, "rollout.temperature": TEMPERATURE, "rollout.max_new_tokens": LONGEST}
    values, trainer = (
        overrides("grpo", folder, write_rows(tmp_path, prompt_rows()), changes),
        trl_trainer(folder, **theirs),
    )
    runs = [take_steps(values | {"train.passes": passes}) for passes in (1, 2)]
    inputs = trl_inputs(runs[0].groups, plain.load(folder), centred=variant == "dr_grpo")
    assert len(set(inputs["completion_mask"].sum(1).tolist())) > 2

    losses = []
    for steps in runs:
        loss = trainer.compute_loss(trainer.model, inputs)
        losses.append(loss.item())
        assert steps.metrics[0]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
        assert_close(steps.after, plain.descend(trainer.model, loss, lr)[0], 1e-5 * lr)
    assert runs[0].metrics[0]["clip_fraction"] == 0
    assert 0.02 < runs[1].metrics[0]["clip_fraction"] < 0.48
