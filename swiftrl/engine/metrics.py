"""A step's metrics and timings."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from swiftrl.distributed.devices import synchronize
from swiftrl.distributed.world import World
from swiftrl.engine.protocol import Measure

LOGGED = "logged/"
"""Before the names that reward functions give to `log_metric`."""
_ADDED_LATER = ("eval/", "time/", "memory/", "throughput/mfu", "throughput/tokens_per_second", "tokens_per_second")


def name_logged_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """What a reward logs goes by its own name, unless that is one of ours."""
    bare = {name: name.removeprefix(LOGGED) for name in metrics}
    return {
        name if bare[name] in metrics or bare[name].startswith(_ADDED_LATER) else bare[name]: value
        for name, value in metrics.items()
    }


def _reduced(measure: Measure) -> tuple[Tensor | float, Tensor | float]:
    if isinstance(measure, Tensor):
        return measure.sum(), measure.numel()
    return measure if isinstance(measure, tuple) else (sum(measure), len(measure))


def sum_and_count(measure: Measure) -> tuple[float, float]:
    total, count = _reduced(measure)
    return float(total), float(count)


class Stats:
    """Sums and counts. Tensors stay on their device until `means`, so that adding never waits for a GPU."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[tuple[Tensor | float, Tensor | float]]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Measure]) -> None:
        for name, measure in metrics.items():
            total, count = _reduced(measure)
            self._parts[name].append((total.detach() if isinstance(total, Tensor) else total, count))

    def absorb(self, other: "Stats") -> None:
        for name, parts in other._parts.items():
            self._parts[name] += parts

    def sums(self) -> dict[str, tuple[float, float]]:
        """This rank's (sum, count) of each metric."""
        return {
            name: (sum(float(total) for total, _ in parts), sum(float(count) for _, count in parts))
            for name, parts in self._parts.items()
        }

    def means(self, world: World) -> dict[str, float]:
        """Collective. Over all ranks; a metric that counted nothing is left out."""
        sums: defaultdict[str, float] = defaultdict(float)
        counts: defaultdict[str, float] = defaultdict(float)
        for rank in world.gather(self.sums()):
            for name, (total, count) in rank.items():
                sums[name] += total
                counts[name] += count
        return {name: sums[name] / counts[name] for name in sorted(sums) if counts[name]}


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._nested = 0.0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """A phase's time leaves out that of the phases inside it."""
        start, outer, self._nested = time.perf_counter(), self._nested, 0.0
        try:
            yield
            synchronize(self._device)
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[phase] += elapsed - self._nested
            self._nested = outer + elapsed
