"""A decoding step as a CUDA graph: one launch in the place of thousands, which the host cannot make fast enough."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from swiftrl.distributed.devices import capture, is_out_of_memory, makes_host_wait
from swiftrl.messages import log

Step = Callable[[Tensor], Tensor]
"""From inputs on the device to logits. To run it twice on the same inputs does no harm."""


class StepGraph:
    """No result of a graph is used until one has given the plain step's, on other inputs than it was recorded with."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.usable, self._proved = True, False
        self.forget()

    def forget(self) -> None:
        """Free the graph, which holds the addresses of the weights and of the cache."""
        self._shape: Hashable = None
        self._replay: Callable[[], Tensor] | None = None

    def run(self, step: Step, inputs: Tensor, shape: Hashable) -> Tensor:
        """`step` of `inputs`, which are in host memory. Steps of one `shape` differ only in their inputs' values."""
        if shape != self._shape or self._replay is None:
            self.forget()
            self._inputs = inputs.to(self.device, non_blocking=True)
            logits = step(self._inputs)
            self._record(step, shape)
            return logits
        self._inputs.copy_(inputs, non_blocking=True)
        if self._proved:
            return self._replay()
        # The plain step comes last, so that the cache holds its keys.
        replayed, logits = self._replay().clone(), step(self._inputs)
        self._proved = bool((replayed - logits).norm() <= 1e-3 * logits.norm())
        if not self._proved:
            self._give_up("its logits differed")
        return logits

    def _record(self, step: Step, shape: Hashable) -> None:
        work = partial(step, self._inputs)
        # A wait would fail the recording too, but less cleanly.
        if not self._proved and makes_host_wait(self.device, work):
            self._give_up("a layer makes the host wait")
            return
        try:
            self._replay, self._shape = capture(self.device, work), shape
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._give_up(str(error).partition("\n")[0])

    def _give_up(self, cause: str) -> None:
        self.usable = False
        self.forget()
        log.warning("The sampler cannot decode this model with CUDA graphs (%s); going on without, more slowly.", cause)
