"""CUDA graphs: operators are run again on the very same tensors, and nothing that the host did is."""

import contextlib

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

recording = []
"""The graph that is being recorded, if any."""
replays = []
waits_warn = [False]


class Graph:
    def __init__(self):
        self.calls = []

    def add(self, operator, args, kwargs, result):
        """All tensors are the host's views of the device's."""
        given = {id(leaf) for leaf in tree_leaves((args, kwargs))}
        made = [leaf if isinstance(leaf, Tensor) and id(leaf) not in given else None for leaf in tree_leaves(result)]
        self.calls.append((operator, args, kwargs, made))

    def replay(self):
        replays.append(len(self.calls))
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, made in self.calls:
                for target, value in zip(made, tree_leaves(operator(*args, **kwargs)), strict=True):
                    if target is not None:
                        target.copy_(value)


@contextlib.contextmanager
def record(graph, capture_error_mode):
    recording.append(graph)
    try:
        yield
    finally:
        recording.clear()
