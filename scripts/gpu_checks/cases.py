"""The cases by name, and the process that runs one: python -m gpu_checks.cases NAME BENCH_AS_JSON RESULT_FILE"""

import json
import pkgutil
import resource
import sys
import traceback
from pathlib import Path

from gpu_checks.bench import Bench, Failed, Skipped

STRATEGIES = ("ddp", "zero3", "fsdp2")
# A function and its arguments. Named, so that only the cases that need torch pay for importing it.
CASES = {
    "kernels": ("forwards:kernels",),
    **{name: ("training:strategy", name) for name in STRATEGIES},
    "context": ("training:context",),
    "resume": ("training:resume",),
    "staleness": ("training:resume", 1),
    "tensor": ("training:tensor",),
    "vllm": ("training:vllm",),
    "episodes": ("training:episodes",),
    "vllm-episodes": ("training:episodes", True),
    "forwards": ("forwards:forwards",),
    "graphs": ("forwards:graphs",),
    **{name: ("training:trainer", name) for name in ("papo", "grpo", "ppo", "dpo", "rm", "sft")},
    "papo-full": ("training:trainer", "papo", False),
    "grpo-nf4": ("training:trainer", "grpo", True, "nf4"),
    **{f"{name}-memory": ("training:memory", name) for name in STRATEGIES},
    "vllm-memory": ("training:memory", "zero3", True),
    "throughput": ("training:throughput",),
}


def run_case(name: str, bench: Bench) -> tuple[str, str]:
    """The result, and its figures or its reason."""
    function, *arguments = CASES[name]
    try:
        return "ok", pkgutil.resolve_name(f"gpu_checks.{function}")(bench, *arguments)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "FAIL", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "FAIL", f"{type(error).__name__}: {error}".splitlines()[0]


if __name__ == "__main__":
    # A hung case is aborted, and a trainer's core dump could fill the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    name, bench, result = sys.argv[1:]
    Path(result).write_text(json.dumps(run_case(name, Bench(**json.loads(bench)))))
