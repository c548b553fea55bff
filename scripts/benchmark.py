"""Time a training step of swiftrl and of TRL on the same work, each in a process of its own.

    python scripts/benchmark.py --data DIR papo-paper grpo-image dpo-text
    python scripts/benchmark.py --data DIR --quick --steps 2 turns-text turns-image
    python scripts/benchmark.py --data DIR --quick --steps 1 prefix-qwen3_5 prefix-gemma3
    python scripts/benchmark.py --data DIR --device cuda --engine vllm --model Qwen/Qwen2.5-VL-3B-Instruct grpo-image

DIR holds the data sets that docs/performance.md describes. Run nothing else meanwhile.
The turns- works compare swiftrl's episodes with its own single turns, and the prefix- works its two forwards.
The context- works compare a process's activation memory under launch.context_parallel with what it is alone.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from timing.work import WORKS, Work


def matmul_rate(work: Work) -> dict[str, float]:
    """The best operations a second of a large matrix product."""
    import torch

    matrix = torch.randn(
        2 * [2048 if work.device == "cpu" else 8192], device=work.device, dtype=getattr(torch, work.dtype)
    )
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return {"rate": 2 * len(matrix) ** 3 / min(seconds)}


def measure(side: str, work: Work, run: argparse.Namespace, **options: int) -> Any:
    """In a new process, so that its peak memory is its own."""
    task = {"side": side, "work": asdict(work), "data": str(run.data), "folder": run.folder, "options": options}
    # One GPU on both sides: transformers' Trainer would spread a larger batch over all that it sees.
    processes = options.get("processes", 1)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(processes)))).split(",")[:processes]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "" if work.device == "cpu" else ",".join(gpus)}
    if side == "context":
        # glibc then returns a freed tensor at once, so that resident memory follows the tensors that are alive.
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
    command = [sys.executable, *launcher, __file__, "--worker", json.dumps(task)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{side} {options} failed with code {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(Path(run.folder, "result.json").read_text())


def worker(task: dict[str, Any]) -> None:
    work, data, folder = Work(**task["work"]), Path(task["data"]), Path(task["folder"])
    result: Any
    if task["side"] == "matmul":
        result = matmul_rate(work)
    elif task["side"] == "turns":
        from timing.turns import time_turns

        result = time_turns(work, data, folder, **task["options"])
    elif task["side"] == "context":
        from timing.context import measure_activations

        result = measure_activations(work, data, folder, **task["options"])
    elif task["side"] == "swiftrl":
        from timing.ours import time_ours

        result = time_ours(work, data, folder, **task["options"])
    else:
        from timing.theirs import time_trl

        result = time_trl(work, data, folder, **task["options"])
    if os.environ.get("RANK", "0") == "0":
        (folder / "result.json").write_text(json.dumps(result))


def step_time(seconds: list[float]) -> str:
    return f"{median(seconds):7.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f} over {len(seconds)})"


def describe(label: str, result: dict[str, Any]) -> str:
    trained = f"{result['trained'] / 1e6:.2f}M trained weights"
    return f"  {label:<20} {step_time(result['seconds'])}, peak {result['peak_gb']:.2f} GiB, {trained}"


def by_phase(result: dict[str, Any]) -> str:
    return "    by phase: " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in result["phases"].items())


def by_count(result: dict[str, Any]) -> str:
    line = "    a step: {prompt:.0f} prompt tokens, {response:.0f} response tokens"
    tools = ", {read:.0f} read from {calls:.0f} tool calls" if result["counts"]["calls"] else ""
    return (line + tools).format(**result["counts"])


def compare_forwards(work: Work, options: argparse.Namespace) -> None:
    results = []
    for label, shared in (("shared prefix", True), ("row by row", False)):
        side = replace(work, shared_prefix=shared)
        results.append(measure("swiftrl", side, options, steps=work.steps, flops=False))
        print(describe(label, results[-1]), by_phase(results[-1]), sep="\n", flush=True)
    shared_side, rows_side = results
    ratio = median(rows_side["seconds"]) / median(shared_side["seconds"])
    print(f"  {ratio:.2f} times as fast as row by row (the target is at least 4)")
    if work.device == "cpu":
        cpu, rows_cpu = shared_side["cpu_seconds"], rows_side["cpu_seconds"]
        print(f"  {rows_cpu / cpu:.2f} times in CPU seconds: {cpu:.2f} a step against {rows_cpu:.2f}", flush=True)


def compare_turns(work: Work, options: argparse.Namespace) -> None:
    results = measure("turns", work, options, steps=work.steps)
    for result in results:
        label = "{turns:g} turn(s), {sampled:g} tokens sampled and {read:g} read".format(**result)
        print(f"  {label:<45} {step_time(result['seconds'])}")
    episodes, as_long, as_sampled = (median(result["seconds"]) for result in results)
    print(f"  {episodes / as_long:.2f} times one turn with as many tokens (the target is at most 1.3)")
    print(f"  {episodes / as_sampled:.2f} times one turn with only as many sampled tokens", flush=True)


def compare_context(work: Work, options: argparse.Namespace) -> None:
    sizes = []
    for processes in (1, work.context):
        result = measure("context", work, options, processes=processes)
        if not result["set_the_peak"]:
            raise RuntimeError("A process held more before the step than during it. Use a longer sequence.")
        sizes.append(result["activations_gb"])
        line = "{activations_gb:.2f} GiB for {tokens} tokens, {time/step:.1f} s, loss {loss:.6f}, norm {grad_norm:.6f}"
        print(f"  {processes} process(es): {line.format(**result)}", flush=True)
    print(f"  {sizes[1] / sizes[0]:.2f} of the activation memory of one process (the target is at most 0.6)")


def compare(work: Work, options: argparse.Namespace) -> None:
    ours = measure("swiftrl", work, options, steps=work.steps, flops=work.flops)
    seconds, peak = median(ours["seconds"]), ours["peak_gb"]
    print(describe("swiftrl", ours), by_count(ours), by_phase(ours), sep="\n")
    if ours["flops"]:
        rate = measure("matmul", work, options)["rate"]
        share = f"{ours['flops'] / seconds / rate:.0%} of this {work.device}'s {rate / 1e9:.0f} GFLOP/s in {work.dtype}"
        print(f"    {ours['flops'] / 1e9:.0f} GFLOP of matrix products a step, at {share}")
    print("    peak GiB after each step: " + " ".join(f"{peak:.2f}" for peak in ours["peaks_gb"]), flush=True)
    trials = []
    beside_trl = work.trl_micro_batches and work.trl_steps and not options.quick
    for size in (options.micro_batches or work.trl_micro_batches) if beside_trl else ():
        try:
            trials.append(measure("TRL", work, options, steps=work.trl_steps, micro_batch=size))
            print(describe(f"TRL, micro-batch {size}", trials[-1]), flush=True)
            if trials[-1]["counts"]:
                print(by_count(trials[-1]), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
    counts = [trial["counts"] for trial in trials if trial["counts"]]
    if any(not math.isclose(own[name], ours["counts"][name], rel_tol=0.02) for own in counts for name in own):
        print("  No ratio: the two sides did not do the same work.", flush=True)
        return
    if trials:
        fastest, least = min(min(trial["seconds"]) for trial in trials), min(trial["peak_gb"] for trial in trials)
        print(
            f"  {fastest / seconds:.2f} times as fast as TRL at its fastest ({seconds:.1f}/{fastest:.1f} s), "
            f"in {peak / least:.2f} of its least memory ({peak:.2f}/{least:.2f} GiB)",
            flush=True,
        )


def run_work(work: Work, options: argparse.Namespace) -> None:
    if work.context > 1:
        compare_context(work, options)
    elif work.shared_prefix is not None:
        compare_forwards(work, options)
    elif work.turns > 1 and work.engine != "builtin":
        print("  Left out: only the built-in sampler's turns can be scripted.")
    elif work.turns > 1 and not work.tools:
        compare_turns(work, options)
    else:
        compare(work, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--engine", choices=["builtin", "vllm"], default="builtin", help="what samples, on both sides")
    parser.add_argument("--model", help="in place of each work's own")
    parser.add_argument("--steps", type=int, help="timed steps of swiftrl (default: the work's own, 2 or 3)")
    parser.add_argument("--trl-steps", type=int, help="timed steps of TRL at each size; 0 leaves it out")
    parser.add_argument(
        "--micro-batches", type=lambda text: [int(size) for size in text.split(",")], help="TRL's, as 1,2,4"
    )
    parser.add_argument("--flops", action="store_true", help="count matrix products in other works than grpo-image")
    parser.add_argument("--quick", action="store_true", help="leave out TRL and the count of matrix products")
    options = parser.parse_args()
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"no work named {', '.join(sorted(unknown))}; there are {', '.join(WORKS)}")
    for name in options.works or WORKS:
        work = replace(WORKS[name], device=options.device, engine=options.engine)
        work = replace(work, model=options.model or work.model, steps=options.steps or work.steps)
        work = work if options.trl_steps is None else replace(work, trl_steps=options.trl_steps)
        work = replace(work, flops=(options.flops or work.flops) and not options.quick)
        print(f"{name}: {work.trainer} on {work.model}, {work.prompts} prompts of {work.data}", flush=True)
        with tempfile.TemporaryDirectory() as folder:  # One for both sides, which so load the same random model.
            options.folder = folder
            run_work(work, options)


if __name__ == "__main__":
    worker(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--worker"] else main()
