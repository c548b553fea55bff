"""Every operator on the stand-in device: CUDA's rules for where its arguments lie, then the CPU's arithmetic."""

import re
import sys
import warnings
from collections import Counter

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standin import flash, graphs
from tests.standin.storage import ON_CPU, device_view, host_view, on_device, point_at

aten = torch.ops.aten

waits = Counter()
"""How often the host would have waited for a GPU, by the line of swiftrl or transformers that made it."""
calls = Counter()
"""By operator, such as "aten._flash_attention_forward"."""

_VIEWS = {aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.set_, aten.is_set_to}
_INDEXING = {aten.index, aten._index_put_impl_}
_TAKE_NUMBERS = {aten.add, aten.sub, aten.mul, aten.div, aten.add_, aten.sub_, aten.mul_, aten.div_, aten.floor_divide}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
_WAITING |= {aten.unique_consecutive, aten._unique2}
_NOT_ON_A_CPU = {
    aten._flash_attention_forward: flash.forward,
    aten._flash_attention_backward: flash.backward,
    aten.histc: lambda values, *rest, **options: torch.histc(values.double(), *rest, **options).to(values.dtype),
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: lambda gradient, x, weight, *rest: aten.convolution_backward(
        gradient, x, weight, [len(weight)], *rest
    ),
}


def run(operator, *args, **kwargs):
    kind = operator.overloadpacket
    if kind in _VIEWS:
        return operator.redispatch(ON_CPU, *args, **kwargs)
    if kind is aten._copy_from:
        return _copy(*args)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    _check_placement(operator, args, kwargs, tensors)
    calls[str(kind)] += 1
    if _must_wait(kind, args, kwargs):
        _count_wait()
    hosts = {id(tensor): host_view(tensor) for tensor in tensors}
    originals = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    args, kwargs = tree_map_only(Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    if kind not in _TAKE_NUMBERS:  # A number that torch had wrapped as a tensor arrives unwrapped.
        args = [
            torch.tensor(value) if isinstance(value, int | float) and str(declared.type) == "Tensor" else value
            for value, declared in zip(args, operator._schema.arguments, strict=False)
        ]
    result = (function := _NOT_ON_A_CPU.get(kind, operator))(*args, **kwargs)
    for graph in graphs.recording:
        graph.add(function, args, kwargs, result)
    for tensor in filter(on_device, tensors):
        if hosts[id(tensor)].shape != tensor.shape:  # resize_, or an out= that grew
            point_at(tensor, hosts[id(tensor)])
    return tree_map_only(
        Tensor, lambda host: originals[id(host)] if id(host) in originals else device_view(host), result
    )


def _copy(source, target, non_blocking=False):
    if on_device(source) != on_device(target) and not non_blocking:
        _count_wait()
    views = host_view(target), host_view(source)
    for graph in graphs.recording:
        assert on_device(source) and on_device(target), "A graph would read the host's memory once it is freed"
        graph.add(Tensor.copy_, views, {}, views[0])
    Tensor.copy_(*views)
    return target


def _check_placement(operator, args, kwargs, tensors):
    """A scalar on the host may join in, and so may the host's indices into a tensor on the device."""
    indexing = operator.overloadpacket in _INDEXING
    checked = [args[0], *args[2:3]] if indexing else tensors
    if any(tensor.dim() and not on_device(tensor) for tensor in checked) or (indexing and not on_device(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got standin:0 and cpu")
    if getattr(kwargs.get("generator"), "device", None) == torch.device("cpu"):
        raise RuntimeError("Expected a 'standin' device type for generator but found 'cpu'")


def _must_wait(kind, args, kwargs):
    if kind in _INDEXING:
        return any(index is not None and (index.dtype == torch.bool or not on_device(index)) for index in args[1])
    return kind in _WAITING or (kind is aten.repeat_interleave and kwargs.get("output_size") is None)


def _count_wait():
    assert not graphs.recording, "A wait ruins a recording"
    if graphs.waits_warn[0]:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    frame = sys._getframe()
    while frame and not (found := re.search(r".*/((?:swiftrl|transformers)/(?!tests/).+)", frame.f_code.co_filename)):
        frame = frame.f_back
    if frame:
        waits[f"{found[1]}:{frame.f_lineno}"] += 1
