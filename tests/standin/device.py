"""A GPU for machines that have none: real numbers, CUDA's rules for placement and autocast, a count of host waits.

    run = on_standin(train, tmp_path / "run", chosen)   # any function that can be imported, and its arguments

It knows nothing of streams, memory, NCCL, DeepSpeed or vLLM. It rests on private parts of the pinned torch, and its
registration cannot be undone, so each use has a process of its own.
"""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from swiftrl.distributed import devices
from tests.distributed.processes import on_ranks
from tests.standin import autocast, graphs, operators
from tests.standin.storage import NAME

MEMORY = 80 * devices.GB
_libraries = []
"""torch drops what a library registered when the library is freed."""


def on_standin(function, *arguments):
    """The result of `function` in a process whose one GPU is the stand-in."""
    return on_ranks(1, _install_and_call, function, arguments)[0]


def _install_and_call(function, arguments):
    _setup_privateuseone_for_python_backend(NAME, backend_module=_Backend())
    torch.autograd.set_multithreading_enabled(False)
    aten, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, fallback))
    fallback.fallback(operators.run, "PrivateUse1")
    for operator in (torch.ops.aten.convolution_overrideable, torch.ops.aten.convolution_backward_overrideable):
        aten.impl(operator.default, functools.partial(operators.run, operator.default), "PrivateUse1")
    # `.data =` may move a tensor between the host and CUDA, but not to just any device.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    autocast.register(aten, fallback)
    torch.nn.modules.module.register_module_forward_pre_hook(_refuse_host_buffers)
    devices.GPU = NAME
    return function(*arguments)


def _refuse_host_buffers(module, _):
    """No operator would: transformers copies some over at each call, which on a GPU is a wait and no error."""
    for name, buffer in module.named_buffers():
        if buffer.device.type == "cpu" and not _waits_on_the_host(module.get_submodule(name.rpartition(".")[0])):
            raise RuntimeError(f"The buffer {name} of {type(module).__name__} was left on the host")


def _waits_on_the_host(layer):
    """With its weights, as in the comparison at the start, which moves one layer at a time."""
    return {weight.device.type for weight in layer.parameters()} == {"cpu"}


class _Backend(_DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    _initialized = True
    CUDAGraph, graph = graphs.Graph, staticmethod(graphs.record)

    def current_stream(self, device=None):
        pass

    def stream(self, stream):
        return contextlib.nullcontext()

    def get_sync_debug_mode(self):
        return graphs.waits_warn[0]

    def set_sync_debug_mode(self, mode):
        graphs.waits_warn[0] = mode

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def device(self, index):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        pass

    def empty_cache(self):
        pass

    def get_device_properties(self, device=None):
        return SimpleNamespace(name=NAME, total_memory=MEMORY)

    def mem_get_info(self, device=None):
        return MEMORY, MEMORY

    def max_memory_allocated(self, device=None):
        return 0
