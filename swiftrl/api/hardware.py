"""The devices that a memory estimate is for: this machine's, or those that a recipe asks for."""

from dataclasses import dataclass

import psutil

from swiftrl.config.settings import Settings
from swiftrl.distributed import outside
from swiftrl.distributed.launch import check_hardware, gpu_count, processes_per_node, smallest_gpu_gb
from swiftrl.messages import UserError

GB = 2**30


@dataclass(frozen=True)
class Hardware:
    kind: str
    """cpu or cuda."""
    devices: int
    """Over all nodes."""
    capacity: float
    """Bytes a device. Processes on a CPU share the machine's."""
    origin: str

    def __str__(self) -> str:
        unit = "GPU" + "s" * (self.devices > 1) if self.kind == "cuda" else "CPU process" + "es" * (self.devices > 1)
        return f"{self.devices} {unit} with {self.capacity / GB:.0f} GB ({self.origin})"


def find_hardware(settings: Settings, gpu_gb: float | None = None) -> Hardware:
    launch, needs = outside.with_slurm_nodes(settings.launch), settings.requires
    here = processes_per_node(launch)
    asked = here * launch.nodes if launch.processes != "auto" or needs is None else max(needs.gpus, launch.nodes)
    if gpu_gb is not None:
        return Hardware("cuda", asked, gpu_gb * GB, "as asked")
    if needs is not None and not (gpu_count() and _suffices(settings)):
        return Hardware("cuda", asked, needs.gpu_memory_gb * GB, "the recipe's; requires=null takes this machine's")
    if gpu_count():
        return Hardware("cuda", here * launch.nodes, smallest_gpu_gb() * GB, "this machine")
    return Hardware("cpu", here * launch.nodes, psutil.virtual_memory().total / here, "this machine")


def _suffices(settings: Settings) -> bool:
    try:
        check_hardware(settings)
    except UserError:
        return False
    return True
