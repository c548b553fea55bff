"""Everything short of training. No weights are loaded, and no run directory is made."""

import math
import re
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from swiftrl.api.assembly import prepare_data
from swiftrl.api.census import Census, take_census
from swiftrl.api.footprint import Footprint, Rows, estimate
from swiftrl.api.hardware import GB, Hardware, find_hardware
from swiftrl.api.preflight import missing_here
from swiftrl.api.remedies import Remedy, by_strategy, remedies
from swiftrl.config.settings import LoraSettings, Settings
from swiftrl.data.dataset import Dataset
from swiftrl.data.encoding import Encoder
from swiftrl.distributed.world import World
from swiftrl.engine.context import total_steps
from swiftrl.engine.feed import epoch_order
from swiftrl.groups import Group
from swiftrl.messages import log
from swiftrl.rewards.scoring import Scorer
from swiftrl.rewards.trial import Trial, try_rewards
from swiftrl.trainers.registry import trainer_class

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
# Fragmentation, and the error of the estimate, need some room.
TIGHT = 0.9


@dataclass(frozen=True)
class Findings:
    """What `swiftrl check --json` prints; docs/commands.md describes the fields."""

    rows: int
    steps: int
    memory_gb: float
    eval_rows: dict[str, int]
    left_out: dict[str, int]
    tokens: dict[str, dict[str, int]]
    example: dict[str, Any]
    batches: list[str]
    rewards: list[Trial]
    untried_rewards: list[str]
    weights: dict[str, int]
    hardware: str
    capacity_gb: float
    fits: bool
    memory_gb_by_phase: dict[str, dict[str, float]]
    memory_gb_by_strategy: dict[str, float]
    remedies: list[Remedy]
    missing_here: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def run_check(settings: Settings, gpu_gb: float | None = None) -> Findings:
    encoder, data = prepare_data(settings, World(), train=True)
    assert data.train is not None
    train, needs = data.train, trainer_class(settings.trainer.name).needs(settings)
    steps, hardware = total_steps(settings, len(train)), find_hardware(settings, gpu_gb)
    rows = _worst_rows(settings, train, steps, encoder)

    @cache
    def census(new_adapter: bool, freeze_vision: bool) -> Census:
        changes = {"lora": LoraSettings() if new_adapter else settings.model.lora, "freeze_vision": freeze_vision}
        return take_census(
            settings.model_copy(update={"model": settings.model.model_copy(update=changes)}), needs, encoder
        )

    def estimator(changed: Settings, devices: Hardware) -> Footprint:
        counted = census(changed.model.lora != settings.model.lora, changed.model.freeze_vision)
        return estimate(changed, counted, rows, devices)

    footprint, policy = estimator(settings, hardware), census(False, settings.model.freeze_vision).policy
    lengths = {"prompt": train.prompt_tokens, "longest response": train.longest_response}
    first = train.group(0)
    return Findings(
        rows=len(train),
        steps=steps,
        memory_gb=footprint.peak / GB,
        eval_rows={name: len(dataset) for name, dataset in data.eval.items()},
        left_out=dict(Counter(_kind_of(row.reason) for row in data.skipped).most_common()),
        tokens={name: _percentiles(values) for name, values in lengths.items() if values.any()},
        example=_example(first, encoder),
        batches=_batches(settings, len(train), steps, hardware.devices, footprint.micro_batch),
        rewards=_trials(settings, first, encoder),
        untried_rewards=[name for name, reward in settings.rewards.items() if reward.model],
        weights={"total": policy.total, "trained": policy.trained},
        hardware=str(hardware),
        capacity_gb=hardware.capacity / GB,
        fits=footprint.peak <= hardware.capacity,
        memory_gb_by_phase={phase: {k: v / GB for k, v in parts.items()} for phase, parts in footprint.phases.items()},
        memory_gb_by_strategy=by_strategy(settings, hardware, estimator),
        remedies=remedies(settings, hardware, estimator) if footprint.peak > TIGHT * hardware.capacity else [],
        missing_here=missing_here(settings),
    )


def _kind_of(reason: str) -> str:
    """A reason without what is particular to its row."""
    return "bad" if re.match(r"\w+ \d+: ", reason) else re.sub(r"has \d+ tokens, over", "is over", reason)


def _percentiles(values: np.ndarray) -> dict[str, int]:
    return {name: int(np.percentile(values, q, method="higher")) for name, q in PERCENTILES.items()}


def _worst_rows(settings: Settings, train: Dataset, steps: int, encoder: Encoder) -> Rows:
    met = epoch_order(len(train), settings.seed, 0, settings.data.shuffle)
    if getattr(settings.trainer, "dynamic_sampling", None) is None:
        met = met[: steps * settings.train.prompts_per_step]
    prompts, responses, longest = (
        lengths[met].astype(np.int64)
        for lengths in (train.prompt_tokens, train.response_tokens, train.longest_response)
    )
    worst = int((prompts + responses).argmax())
    group = train.group(int(met[worst]))
    count = len(group.responses)
    if settings.trainer.data_kind == "prompts":
        count, longest = settings.rollout.group_size, np.full(len(met), settings.rollout.max_new_tokens)
        responses = count * longest
    return Rows(
        prompt=int(prompts.max()),
        group=int(prompts[worst] + responses[worst]),
        padded_group=count * int((prompts + longest).max()),
        response_share=float(responses.sum() / (prompts + responses).sum()),
        image_tokens=int(np.isin(group.prompt.ids.numpy(), encoder.banned_ids).sum()),
        pixel_bytes=sum(tensor.nbytes for tensor in group.prompt.inputs.values()),
    )


def _example(group: Group, encoder: Encoder) -> dict[str, Any]:
    """Decoded from the very ids that the model gets. A run of image tokens is given with its length."""

    def text(ids: list[int]) -> str:
        return encoder.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    runs = ((image, list(run)) for image, run in groupby(group.prompt.ids.tolist(), encoder.banned_ids.__contains__))
    return {
        "source": group.example.source,
        "row": group.example.row,
        "prompt": "".join(f"{text(ids[:1])}(x{len(ids)})" if image else text(ids) for image, ids in runs),
        "prompt_tokens": len(group.prompt),
        "images": [list(image.size) for image in group.prompt.images],
        "responses": [{"trained": text(r.ids.tolist()), "tokens": len(r), "score": r.reward} for r in group.responses],
    }


def _batches(settings: Settings, rows: int, steps: int, devices: int, micro_batch: int) -> list[str]:
    train, rollout = settings.train, settings.rollout
    prompts = min(train.prompts_per_step, rows)
    per_update, per_epoch = min(train.prompts_per_update or prompts, prompts), math.ceil(rows / prompts)
    step = f"A step takes {_some(prompts, 'prompt')}"
    if settings.trainer.data_kind == "prompts":
        step += f" and samples {_some(rollout.group_size, 'response')} of up to {rollout.max_new_tokens:,} tokens "
        step += f"for each, {prompts * rollout.group_size:,} in all"
    updates = train.passes * math.ceil(prompts / per_update)
    short = f", the last of {_some(rows % prompts, 'prompt')}" if rows % prompts else ""
    each = f"Each of {devices} devices" if devices > 1 else "The device"
    return [
        f"{step}.",
        f"It makes {_some(updates, 'update')} of {_some(per_update, 'prompt')}"
        + (f", in {train.passes} passes over the same responses." if train.passes > 1 else "."),
        f"{each} takes up to {_some(math.ceil(per_update / devices), 'prompt')} an update, "
        f"in micro-batches of up to {micro_batch:,} tokens.",
        f"An epoch is {_some(per_epoch, 'step')}{short}. The run is {_some(steps, 'step')}, "
        f"which is {steps / per_epoch:.3g} epoch{'s' * (steps != per_epoch)}.",
    ]


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _trials(settings: Settings, group: Group, encoder: Encoder) -> list[Trial]:
    functions = {name: reward for name, reward in settings.rewards.items() if reward.model is None}
    with closing(Scorer(settings.model_copy(update={"rewards": functions}))) as scorer:
        trials = try_rewards(
            scorer, group, lambda text: torch.tensor(encoder.tokenizer.encode(text, add_special_tokens=False))
        )
    if trials and not any(functions[t.name].weight * ((t.gold_score or 0) - (t.wrong_score or 0)) > 0 for t in trials):
        log.warning("No reward prefers the first row's gold answer to a wrong one. Check that this is as you mean it.")
    return trials
