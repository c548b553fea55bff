"""One step: get groups, then update the weights on them."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import get_scheduler

from swiftrl.config.sections.loop import OptimSettings
from swiftrl.distributed.devices import is_out_of_memory, peak_bytes, peak_flops
from swiftrl.engine.batches.balance import rebalance
from swiftrl.engine.batches.set_metrics import SetLosses, prompts_by_set
from swiftrl.engine.context import Context
from swiftrl.engine.metrics import Stats, name_logged_metrics
from swiftrl.engine.protocol import TrainerProtocol
from swiftrl.engine.staleness.rollout_queue import RolloutQueue
from swiftrl.groups import Group
from swiftrl.messages import UserError, log
from swiftrl.models.flops import UpdateFlops
from swiftrl.models.forward.batching import MicroBatch

MOST_SKIPPED = 3


def schedule_factor(optim: OptimSettings, step: int, total_steps: int) -> float:
    """What the schedule multiplies the rates by on this step, which counts from 1."""
    name = "constant_with_warmup" if optim.schedule == "constant" else optim.schedule
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = get_scheduler(name, optimizer, optim.warmup_of(total_steps), total_steps)
    return float(scheduler.lr_lambdas[0](step - 1))


@contextmanager
def _room_for_optimizer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory for the gradients and the optimizer's state, which smaller micro-batches do not shrink. "
            "Set model.lora.r=16, or spread them with launch.strategy=zero3; `swiftrl check` estimates each."
        ) from error


@dataclass
class Stepper:
    context: Context
    trainer: TrainerProtocol
    skipped_in_a_row: int = 0
    weights_moved: bool = False
    """Whether the step in progress may have changed them. The loop clears it once that step is whole."""
    flops: float = 0.0
    """What this rank's groups have needed in the latest step's updates."""

    def __post_init__(self) -> None:
        online = self.context.rollouts is not None and self.context.settings.trainer.data_kind == "prompts"
        self.queue = RolloutQueue(self.context, self.trainer) if online else None
        self._count_flops = UpdateFlops.of(self.context.models.root)
        self._peak_flops = peak_flops(self.context.world.device, self.context.strategy.dtype)

    def step(self, step: int) -> tuple[dict[str, float], list[Group]]:
        """Collective. The step's metrics, and this rank's groups."""
        context, trainer, settings = self.context, self.trainer, self.context.settings
        world, start = context.world, time.perf_counter()
        context.step, context.stats, self.flops = step, Stats(), 0.0
        context.timer.seconds.clear()
        per_update = settings.train.prompts_per_update or settings.train.prompts_per_step
        groups = rebalance((self.queue or trainer).collect(step), per_update, world)
        if context.feed is not None and context.feed.reads_ahead and step < context.total_steps:
            context.feed.read_ahead(settings.train.prompts_per_step)
        groups = trainer.annotate(groups)
        context.stats.add(prompts_by_set(context, groups))
        prompts, tokens = map(sum, zip(*world.gather((len(groups), sum(g.tokens for g in groups))), strict=True))

        factor = schedule_factor(settings.optim, step, context.total_steps)
        rates = {name: factor * rate for name, rate in trainer.learning_rates().items()}
        updates = [[g for g in groups if g.position // per_update == i] for i in range(math.ceil(prompts / per_update))]
        updates *= settings.train.passes
        with context.stop.deferred(), context.timer("update"):
            outcomes = [self._update(own, rates, only=len(updates) == 1) for own in updates]
            if self.queue is not None:
                self.queue.finish_sampling()
        if context.rollouts is not None:
            context.rollouts.engine.weights_changed()

        applied = [outcome for outcome in outcomes if math.isfinite(sum(outcome))]
        loss, norm = (sum(column) / len(applied) for column in zip(*applied, strict=True)) if applied else (0.0, 0.0)
        if outcomes and not applied:
            loss, norm = outcomes[-1]
        metrics = {"step": step, "loss": loss, "grad_norm": norm, "lr": rates["policy"], **context.stats.means(world)}
        metrics["updates/skipped"] = len(outcomes) - len(applied)
        metrics = name_logged_metrics(metrics)
        trainer.after_step(metrics)
        seconds = time.perf_counter() - start
        metrics |= {f"time/{phase}": spent for phase, spent in context.timer.seconds.items()}
        metrics |= {"time/step": seconds, "tokens_per_second": tokens / seconds}
        held, flops, peaks = zip(*world.gather((peak_bytes(world.device), self.flops, self._peak_flops)), strict=True)
        metrics["throughput/tokens_per_second_per_device"] = tokens / seconds / world.size
        if sum(flops) > 0 and sum(peaks) > 0:  # Either is NaN where it is not known.
            metrics["throughput/mfu"] = sum(flops) / metrics["time/update"] / sum(peaks)
        metrics["memory/peak_gb"] = max(held) / 2**30
        return metrics, groups

    def _update(self, groups: list[Group], rates: Mapping[str, float], only: bool) -> tuple[float, float]:
        """The loss and the gradient's norm, both before the update, which may be the step's `only` one."""
        context, trainer = self.context, self.trainer
        trainer.before_update(groups)
        totals: Counter[str] = Counter()
        for rank in context.world.gather([dict(trainer.counts(group)) for group in groups]):
            for counts in rank:
                totals.update(counts)
        passes, undo = context.models.passes, context.strategy.discard_gradients
        by_set = SetLosses(context, trainer, groups)
        context.stats.add(by_set.counts())
        loss = sum(context.world.gather(passes.within_memory(lambda: self._accumulate(groups, totals, by_set), undo)))
        if only and self.queue is not None:
            # Until the weights move, the step before can be saved if the server dies or a signal comes.
            with context.stop.deferred(False):
                self.queue.wait_for_server()
        moved_before, self.weights_moved = self.weights_moved, True
        with _room_for_optimizer():
            norm = context.strategy.step(rates, veto=not math.isfinite(loss))
        if math.isfinite(loss + norm):
            self.skipped_in_a_row = 0
            return loss, norm
        self.skipped_in_a_row += 1
        self.weights_moved = moved_before
        cause = (
            f"the loss was {loss}" if not math.isfinite(loss) else f"the gradient's norm was {norm} (loss {loss:.4g})"
        )
        if self.skipped_in_a_row >= MOST_SKIPPED:
            raise UserError(
                f"Step {context.step}: {MOST_SKIPPED} updates in a row were skipped; in the last, {cause}. "
                "Lower optim.lr, check the size of the rewards, or try model.dtype=float32."
            )
        log.warning("Step %d: an update was skipped because %s. The weights are unchanged.", context.step, cause)
        return loss, norm

    def _accumulate(self, groups: list[Group], totals: Mapping[str, float], by_set: SetLosses) -> float:
        """Backpropagate this rank's part of an update, and return its part of the loss."""
        context, trainer, models = self.context, self.trainer, self.context.models
        groups = [group for group in groups if trainer.carries_loss(group)]
        copies = max((len(trainer.inputs([group])) for group in groups), default=1)
        batches = models.passes.plan(groups, trainer.splits_groups, copies, at_least=1)
        real_batches = sum(context.world.gather(sum(batch.share for batch in batches if batch.groups)))
        stats = Stats()
        failures: list[Exception] = []

        # A function of its own, so that one micro-batch's graph is gone before the next one's is built.
        def backpropagate(batch: MicroBatch) -> Tensor:
            output, value = models.passes.run(trainer.inputs(batch.groups), batch.filler, trainer.request)
            try:
                if batch.groups and not failures:
                    loss = trainer.loss(batch.groups, output, totals)
                    value = value + loss.value + models.router_coef * output.aux_loss.sum() * batch.share / real_batches
                    stats.add({**loss.metrics, "router/aux_loss": output.aux_loss})
                    stats.add(by_set.parts(batch.groups, output))
            except Exception as error:
                if not context.strategy.passes_are_collective:
                    raise
                failures.append(error)  # The other ranks need this one's part in their remaining passes.
            context.strategy.backward(value, last=batch is batches[-1])
            return value.detach()

        # A reward, a plugin or the caller may have turned gradients off.
        with context.strategy.lockstep(), torch.enable_grad():
            with _room_for_optimizer():
                context.strategy.begin_update()
            total = sum(map(backpropagate, batches))
        if failures:
            raise failures[0]
        context.stats.absorb(stats)
        # Ahead of the wait for the loss, so that a GPU is still at work meanwhile.
        self.flops += self._count_flops(trainer.inputs(groups), trainer.request)
        return float(total)
