"""PAPO's self-check: proof, on the user's own model and first batch, that the perception term is wired in."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swiftrl.config.methods import Perception
from swiftrl.engine.context import Context
from swiftrl.engine.protocol import Loss
from swiftrl.groups import Group, Prompt
from swiftrl.messages import UserError, log
from swiftrl.models.backbone import Output

FILE = "self_check.json"
MOST_DEFERRALS = 8
# Two float32 passes over the same image differ by about this much, so less is no sign of a mask.
ROUNDING_KL = 1e-11
# A GPU's backward pass is not deterministic: a difference counts from this many times that of two identical passes.
NOISE_MARGIN = 10


def tensor_digest(*tensors: Tensor | np.ndarray) -> str:
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(np.ascontiguousarray(tensor).tobytes())
    return content.hexdigest()


def _pixels(prompt: Prompt) -> str:
    return tensor_digest(prompt.inputs["pixel_values"])


def _contents(prompt: Prompt) -> str:
    return tensor_digest(prompt.ids, *prompt.inputs.values(), *map(np.asarray, prompt.images))


def _lit(prompt: Prompt, perception: Perception) -> np.ndarray:
    """For each unit that a mask can hide, whether there is anything in it."""
    if perception.mask == "pixel":
        return prompt.inputs["pixel_values"].numpy().ravel() != 0
    patches = [np.asarray(image).max(-1) for image in prompt.images]
    for axis in (0, 1):
        patches = [np.maximum.reduceat(p, range(0, p.shape[axis], perception.patch_size), axis) for p in patches]
    return np.concatenate([patch.ravel() for patch in patches]) != 0


def measure_mask(group: Group, index: int, mask: Callable[[Group], Group], perception: Perception) -> dict[str, Any]:
    """Reads the mask of `group.pictured[index]` off its result, and takes nothing from the code that made it."""
    prompt = group.pictured[index]
    before, lit = _contents(prompt), _lit(prompt, perception)
    first, second = (mask(group).pictured[index] for _ in range(2))
    shapes = [{name: tensor.shape for name, tensor in p.inputs.items()} for p in (prompt, first)]
    return {
        "ids_unchanged": torch.equal(first.ids, prompt.ids) and shapes[0] == shapes[1],
        "pixels_unchanged": _contents(prompt) == before,
        "mask_repeats": _contents(first) == _contents(second),
        "mask_units": int(lit.sum()),
        "masked_share": float((lit & ~_lit(first, perception)).sum() / max(1, lit.sum())),
        "ids_sha256": tensor_digest(prompt.ids),
        "pixels_sha256": _pixels(prompt),
        "masked_pixels_sha256": _pixels(first),
    }


class SelfCheck:
    """Watches a real step. Its gradients are taken on copies of the log-probs, so no weight or shard is touched."""

    def __init__(self, perception: Perception, context: Context) -> None:
        self.perception, self.context = perception, context
        self._active = False
        self._masks: list[dict[str, Any]] = []
        self._gradients: list[dict[str, float]] = []

    def is_due(self, state: Mapping[str, Any]) -> bool:
        return self.perception.self_check and not state.get("self_check_passed")

    def begin(self, state: Mapping[str, Any], groups: Sequence[Group], mask: Callable[[Group], Group]) -> None:
        self._active = self.is_due(state)
        # The first prompt that has an image, and an observation that has one.
        prompts = [(group, 0) for group in groups if group.prompt.images]
        observed = [(group, -1) for group in groups if any(response.pictured for response in group.responses)]
        chosen = prompts[:1] + observed[:1] if self._active else []
        self._masks = [measure_mask(group, index, mask, self.perception) for group, index in chosen]
        self._gradients = []

    def observe(
        self,
        output: Output,
        masked: Tensor,
        papo_loss: Callable[[Output, Tensor, tuple[float, float, float]], Loss],
        grpo_loss: Callable[[Output], Loss],
    ) -> None:
        if not self._active:
            return
        real = (output.logprobs, output.support_logprobs, masked)
        whole, within, other = leaves = [tensor.detach().requires_grad_() for tensor in real]
        copy = output._replace(logprobs=whole, support_logprobs=within)
        grpo, off, on = grpo_loss(copy), *(papo_loss(copy, other, (coef, 0.0, 0.0)) for coef in (0.0, 1.0))
        grpo_gradient, repeated_gradient, off_gradient, on_gradient = (
            torch.stack(torch.autograd.grad(loss.value, leaves, materialize_grads=True))
            for loss in (grpo, grpo_loss(copy), off, on)
        )
        noise = repeated_gradient - grpo_gradient
        pictured = float(on.metrics["papo/perception_kl"][1]) > 0
        attached = [tensor.requires_grad for tensor in real[: 3 if self.perception.masked_grad and pictured else 2]]
        self._gradients.append(
            {
                "detached": float(not all(attached)),
                "loss_difference": float((off.value - grpo.value).detach().abs()),
                "gradient_difference": float((off_gradient - grpo_gradient).abs().sum()),
                "noise": float(noise.abs().sum()),
                "squared_noise": float(noise[0].double().square().sum()),
                "squared_norm": float((on_gradient - off_gradient)[0].double().square().sum()),
                "weighted": float(pictured and bool(on.value != off.value)),
            }
        )

    def conclude(self, state: dict[str, Any], metrics: Mapping[str, float]) -> None:
        """Collective. Passes, defers to the next step, or stops the run."""
        if not self._active:
            return
        self._active, world = False, self.context.world
        masks = [mask for rank in world.gather(self._masks) for mask in rank]
        parts = [part for rank in world.gather(self._gradients) for part in rank]
        figures: dict[str, Any] = {"step": self.context.step, "deferrals": state.get("self_check_deferrals", 0)}
        faults: list[str] = []
        unshown: str | None = "no step had an image"
        if "groups/rounds" in metrics:
            unshown = "dynamic sampling kept no group with an image: check that the rewards can differ within a group"
        if masks:
            sums = {name: sum(part[name] for part in parts) for name in parts[0]}
            figures |= masks[0] | {
                "mask_ratio": self.perception.mask_ratio,
                "logprobs_attached": not sums["detached"],
                "loss_difference_at_coef_0": sums["loss_difference"],
                "gradient_difference_at_coef_0": sums["gradient_difference"],
                "gradient_noise": sums["noise"],
                "perception_kl": metrics["papo/perception_kl"],
                "clamped_fraction": metrics["papo/clamped_fraction"],
                "perception_grad_norm": math.sqrt(sums["squared_norm"]),
                "perception_grad_noise": math.sqrt(sums["squared_noise"]),
            }
            unshown = self._unshown(figures, sums["weighted"] > 0)
            faults = [fault for mask in masks for fault in self._mask_faults(mask)] + _loss_faults(figures, unshown)
        if unshown and not faults:
            if figures["deferrals"] < MOST_DEFERRALS:
                state["self_check_deferrals"] = figures["deferrals"] + 1
                if self.context.step < self.context.total_steps:
                    log.info("The self-check waits for another batch: %s.", unshown)
                else:
                    log.warning("The run ends before PAPO's self-check could pass: %s.", unshown)
                return
            faults = [f"in {MOST_DEFERRALS + 1} steps, {unshown}"]
        faults = list(dict.fromkeys(faults))
        if self.context.run is not None:
            self.context.run.write_json(FILE, {"status": "failed" if faults else "passed", "faults": faults, **figures})
        if faults:
            raise UserError(f"PAPO's self-check failed: {'; '.join(faults)}. Its figures are in {FILE}.")
        state["self_check_passed"] = True
        log.info(
            "Self-check passed: perception KL %.3g, masked share %.2f.",
            figures["perception_kl"],
            figures["masked_share"],
        )

    def _mask_faults(self, mask: Mapping[str, Any]) -> list[str]:
        ratio, share = self.perception.mask_ratio, mask["masked_share"]
        tolerance = max(0.05, 4 * math.sqrt(ratio * (1 - ratio) / mask["mask_units"])) if mask["mask_units"] else 1.0
        checks = {
            "masking changed the prompt's ids or lengths": mask["ids_unchanged"],
            "masking changed the original pixels": mask["pixels_unchanged"],
            "the same key gave two masks": mask["mask_repeats"],
            f"the mask hid {share:.2f} of the image, not {ratio}": abs(share - ratio) <= tolerance,
        }
        return [fault for fault, holds in checks.items() if not holds]

    def _unshown(self, figures: Mapping[str, Any], weighted: bool) -> str | None:
        """Why this batch cannot show the term at work, if it cannot."""
        if figures["perception_kl"] <= ROUNDING_KL:
            return "the perception KL was 0: the model's output does not depend on the masked image"
        if figures["clamped_fraction"] == 1:
            return "every token's KL was clamped: raise trainer.perception.kl_max"
        if not weighted and getattr(self.context.settings.trainer, "mask_truncated", False):
            return "every response was truncated and carried no loss: raise rollout.max_new_tokens"
        return None


def _loss_faults(figures: Mapping[str, Any], unshown: str | None) -> list[str]:
    norm = figures["perception_grad_norm"]
    allowed = 1e-6 + NOISE_MARGIN * figures["gradient_noise"]
    acts = norm > NOISE_MARGIN * figures["perception_grad_noise"]
    checks = {
        "the log-probs are not attached to the graph": figures["logprobs_attached"],
        "at coef 0 the loss is not grpo's": figures["loss_difference_at_coef_0"] <= 1e-6,
        "at coef 0 the gradient is not grpo's": figures["gradient_difference_at_coef_0"] <= allowed,
        "the perception KL is not finite": math.isfinite(figures["perception_kl"]),
        f"the perception gradient's norm is {norm}": math.isfinite(norm) and (acts or unshown is not None),
    }
    return [fault for fault, holds in checks.items() if not holds]
