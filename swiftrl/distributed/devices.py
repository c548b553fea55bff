"""What a device can do, how much memory it has, and the sizes that suit it. Torch is imported as late as can be."""

from __future__ import annotations

import math
import os
import re
import resource
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    import torch

GPU = "cuda"
"""torch's name for the kind of device that is used where there is one."""
GB = 2**30


@dataclass(frozen=True)
class DeviceSizes:
    """They change speed and memory, never the result."""

    micro_batch_limit: int
    """The most tokens that an automatic budget allows."""
    micro_batch_target: int
    """Tokens that small groups are put together up to."""
    vision_batch: int
    """Prompt tokens whose images a frozen vision tower takes at once."""
    logits_chunk: int
    decoded_rows: int
    """The most responses that the built-in sampler decodes together."""
    zero_bucket: int
    """Elements. DeepSpeed's own defaults reserve 2 GB and more a buffer."""
    runtime_bytes: float
    """On a CPU, the process with its libraries loaded. On a GPU, an allowance for the context, NCCL and workspaces."""


# Twice the target would take twice the memory, and make a CPU's matrix products hardly faster. A vision tower runs
# fastest there while its activations fit the cache.
CPU_SIZES = DeviceSizes(
    micro_batch_limit=4096,
    micro_batch_target=640,
    vision_batch=160,
    logits_chunk=2**23,
    decoded_rows=64,
    zero_bucket=10**6,
    runtime_bytes=0.7 * GB,
)
GPU_SIZES = DeviceSizes(
    micro_batch_limit=32768,
    micro_batch_target=32768,
    vision_batch=sys.maxsize,
    logits_chunk=2**28,
    decoded_rows=1024,
    zero_bucket=5 * 10**7,
    runtime_bytes=1.5 * GB,
)

# Dense TFLOP/s from the makers' data sheets, which often print twice as much, for sparse weights. By the words of a
# card's name: in bfloat16 with float32 sums, and in float32 without TF32.
_PEAK_TFLOPS: dict[str, tuple[float, float]] = {
    "B200": (2250, math.nan),
    "GB200": (2500, math.nan),
    "H200": (989, math.nan),
    "H200 NVL": (835, math.nan),
    "H100": (989, 66.9),
    "H100 NVL": (835, math.nan),
    "H100 PCIe": (756, 51.2),
    "H800": (989, math.nan),
    "H800 PCIe": (756, math.nan),
    "H20": (148, math.nan),
    "A100": (312, 19.5),
    "A800": (312, math.nan),
    "L40S": (362, math.nan),
    "L40": (181, 90.5),
    "L20": (119.5, math.nan),
    "L4": (121, 30.3),
    "RTX 4090": (165.2, 82.6),
    "MI300X": (1307, math.nan),
    "MI325X": (1307, math.nan),
}
_LESSER_VARIANTS = {"MIG", "Laptop", "D"}


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def sizes_for(device: torch.device) -> DeviceSizes:
    return GPU_SIZES if is_gpu(device) else CPU_SIZES


def may_have_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel is worth trying: older cards lack it, and no card has it for float32."""
    return is_gpu(device) and dtype.itemsize == 2


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The most operations a second in products of this dtype. NaN where that is not known."""
    words = set(re.findall(r"\w+", _backend(device.type).get_device_properties(device).name if is_gpu(device) else ""))
    cards = [card for card in _PEAK_TFLOPS if words.issuperset(card.split())]
    if not cards or words & _LESSER_VARIANTS:
        return math.nan
    half, single = _PEAK_TFLOPS[max(cards, key=len)]
    return 1e12 * (half if dtype.itemsize == 2 else single)


def collective_backend(device: torch.device) -> str:
    return "nccl" if is_gpu(device) else "gloo"


def has_gpu() -> bool:
    return _backend(GPU).is_available()


def gpu_count() -> int:
    return _backend(GPU).device_count()


def smallest_gpu_gb() -> float:
    return min(_backend(GPU).get_device_properties(index).total_memory for index in range(gpu_count())) / GB


def gpu_descriptions() -> list[str]:
    found = map(_backend(GPU).get_device_properties, range(gpu_count() if has_gpu() else 0))
    return [f"{gpu.name} ({gpu.total_memory / GB:.0f} GiB, capability {gpu.major}.{gpu.minor})" for gpu in found]


def default_device() -> torch.device:
    import torch

    return torch.device(GPU, _backend(GPU).current_device()) if has_gpu() else torch.device("cpu")


def announce_to_deepspeed() -> None:
    """Before anything imports it: finding no GPU by itself, it warns on stdout."""
    if not has_gpu():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def synchronize(device: torch.device) -> None:
    """Wait for the work that has been queued."""
    if is_gpu(device):
        _backend(device.type).synchronize(device)


def current_stream(device: torch.device) -> Any:
    return _backend(device.type).current_stream(device)


def switch_stream(device: torch.device, stream: Any) -> None:
    """Later work goes to `stream`, and starts after all that has been queued."""
    if is_gpu(device):
        synchronize(device)
        _backend(device.type).set_stream(stream)


def makes_host_wait(device: torch.device, work: Callable[[], object]) -> bool:
    """Does `work`. The mode holds for all threads, so it only warns."""
    backend = _backend(device.type)
    before = backend.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        backend.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            backend.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in warned)


def capture(device: torch.device, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`work` as a CUDA graph. Each call runs its kernels again, on the same addresses, and overwrites its result."""
    backend = _backend(device.type)
    graph = backend.CUDAGraph()
    # Other threads, such as NCCL's watchdog, go on making calls. After a failure torch stays on its own stream.
    with backend.stream(backend.current_stream(device)), backend.graph(graph, capture_error_mode="thread_local"):
        result = work()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def release_cache(device: torch.device) -> None:
    """Give back the memory that torch keeps for later tensors."""
    if is_gpu(device):
        _backend(device.type).empty_cache()


def total_bytes(device: torch.device) -> int:
    if is_gpu(device):
        return _backend(device.type).get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def free_bytes(device: torch.device) -> int:
    if not is_gpu(device):
        return psutil.virtual_memory().available
    # Reserved less allocated would also count vLLM's private pools, which no tensor of ours can use.
    release_cache(device)
    return _backend(device.type).mem_get_info(device)[0]


def peak_bytes(device: torch.device) -> int:
    """The most that tensors have held on a GPU, or that the process has held on a CPU."""
    if is_gpu(device):
        return _backend(device.type).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """A CPU's peak is the process's, and stays."""
    if is_gpu(device):
        _backend(device.type).reset_peak_memory_stats(device)


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _backend(kind: str) -> Any:
    import torch

    return torch.get_device_module(kind)
