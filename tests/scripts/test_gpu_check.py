import json
import math
import sys
from importlib.util import find_spec

import gpu_check
import psutil
import pytest
import torch
from gpu_checks import training
from gpu_checks.bench import Bench
from gpu_checks.cases import CASES, run_case
from gpu_checks.processes import first_error

from swiftrl.models.forward import attention
from tests.standin.device import on_standin

# Its worker leads a session of its own, as a launcher's do, and outlives it.
LAUNCHER = """
import os, signal, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
open(sys.argv[1], "w").write(str(worker.pid))
time.sleep(1)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def bench(tmp_path):
    return Bench(str(tmp_path), str(tmp_path), small=True, processes=2, gpu_gb=0)


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs a program in each case's place, and gives the exit code and the closing table."""

    def run(programs, *flags):
        monkeypatch.setattr(gpu_check, "case_command", lambda name, _, result: programs[name](str(result)))
        code = gpu_check.main(["--small", *programs, *flags])
        return code, table_of(capsys.readouterr().out)

    return run


def table_of(output):
    rows = [line[2:-2].split(" | ") for line in output.rpartition("|---|\n")[2].splitlines()]
    return {name: (result, details) for name, result, _, details in rows}


def program(code, *arguments):
    return lambda result: [sys.executable, "-c", code, *arguments, result]


def ends_as(*outcome):
    return program("import sys; open(sys.argv[2], 'w').write(sys.argv[1])", json.dumps(outcome))


def test_a_crash_ends_no_other_case_and_leaves_no_worker(check, tmp_path):
    programs = {"ddp": program(LAUNCHER, str(tmp_path / "pid")), "zero3": program("raise MemoryError('no | room')")}
    code, table = check(programs | {"resume": ends_as("ok", "equal")})
    assert code == 1
    assert table == {
        "ddp": ("FAIL", "killed by SIGKILL, which the system does when host memory runs out"),
        "zero3": ("FAIL", "MemoryError: no \\| room"),
        "resume": ("ok", "equal"),
    }
    states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    assert states.get(int((tmp_path / "pid").read_text())) in (None, psutil.STATUS_ZOMBIE)


def test_a_hang_ends_no_other_case(check):
    code, table = check(dict.fromkeys(["ddp", "rm"], program("import time; time.sleep(600)")), "--timeout", "0.3")
    assert (code, list(table.values())) == (1, 2 * [("FAIL", "no end after 0.3 s; --timeout allows more")])


def test_a_signal_still_gets_the_table(check):
    stop = program("import os, time; os.kill(os.getppid(), 15); time.sleep(600)")
    code, table = check({"ddp": ends_as("ok", "equal"), "zero3": stop, "rm": ends_as("ok", "equal")})
    assert (code, [result for result, _ in table.values()]) == (1, ["ok", "not run", "not run"])


def test_a_skip_says_why_and_is_no_failure(monkeypatch, bench, check):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    code, table = check({name: ends_as(*run_case(name, bench)) for name in ("zero3", "vllm")})
    assert code == 0
    assert table == {"zero3": ("skipped", "DeepSpeed is not installed"), "vllm": ("skipped", "vLLM is not installed")}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("warning: Error rate\nerror: Out of memory.\nMore.\nRuntimeError: echo", "error: Out of memory."),
        ("Traceback:\n  raise OSError\n[rank1]: torch.OutOfMemoryError: 2 GiB\n", "torch.OutOfMemoryError: 2 GiB"),
        ("step 1\nNCCL watchdog\n", "exit code 1: NCCL watchdog"),
    ],
)
def test_the_first_error_is_found(output, expected):
    assert first_error(output, 1) == expected


@pytest.mark.parametrize(
    ("fault", "result"),
    [
        ({}, "ok"),
        ({"grad_norm": 1.0}, "FAIL"),
        ({"loss": math.nan}, "FAIL"),
        ({"updates/skipped": 1}, "FAIL"),
        ({"rollout/logprob_gap": 0.01}, "FAIL"),
    ],
)
def test_a_strategy_must_give_the_figures_of_one_process(monkeypatch, bench, fault, result):
    step = {"step": 1, "loss": 0.1, "grad_norm": 2.0, "entropy": 5.0, "kl/ref": 0.2, "updates/skipped": 0}
    step |= {"time/rollout": 1.0, "rollout/logprob_gap": 1e-6}
    monkeypatch.setattr(Bench, "inputs", lambda *_: {})
    monkeypatch.setattr(
        Bench, "train", lambda _, name, *__, **___: [step, step, step | (fault if name == "fsdp2" else {})]
    )
    assert run_case("fsdp2", bench)[0] == result


@pytest.mark.slow
def test_the_forwards_agree_unless_responses_see_each_other(monkeypatch, bench):
    def one_segment(_, packing):
        return attention.TreeLayout([attention.Segment(range(len(packing.ids)))], torch.device("cpu"))

    assert run_case("forwards", bench)[0] == "ok"
    monkeypatch.setattr("swiftrl.models.forward.shared_prefix.SharedPrefix.layout", one_segment)
    monkeypatch.setattr("swiftrl.models.forward.comparison.find_fault", lambda *_: None)
    result, details = run_case("forwards", bench)
    assert (result, details.startswith("mean log-prob error")) == ("FAIL", True)


@pytest.mark.slow
def test_every_case_passes_at_the_small_size(capsys):
    code = gpu_check.main(["--small"])
    table = table_of(capsys.readouterr().out)
    assert (code, list(table)) == (0, list(CASES)), table
    may_skip = {"kernels", "graphs", "vllm", "vllm-episodes", "vllm-memory"}
    may_skip |= set() if find_spec("deepspeed") else {"zero3", "zero3-memory"}
    assert {name for name, (result, _) in table.items() if result != "ok"} <= may_skip


@pytest.mark.parametrize(
    ("all_weights_gb", "label"), [(46, "all weights"), (76, "LoRA, as all weights would take 76 GiB")]
)
def test_lora_stands_in_where_all_weights_barely_fit(monkeypatch, bench, all_weights_gb, label):
    def estimate(_, settings):
        return {"memory_gb": 14 if "model.lora.r" in settings else all_weights_gb, "capacity_gb": 79, "fits": True}

    step = {"step": 1, "loss": 0.1, "grad_norm": 2.0, "updates/skipped": 0, "memory/peak_gb": 12, "time/step": 1}
    monkeypatch.setattr(Bench, "inputs", lambda *_: {})
    monkeypatch.setattr(Bench, "estimate", estimate)
    monkeypatch.setattr(Bench, "train", lambda *_, **__: [step, step])
    assert run_case("ddp-memory", bench)[1].startswith(f"{label}: estimate")


@pytest.mark.parametrize(("known", "shown"), [({"throughput/mfu": 0.3125}, "31.2%"), ({}, "unknown on this device")])
def test_throughput_is_shown_beside_its_goal(monkeypatch, bench, known, shown):
    step = {"step": 1, "loss": 0.1, "grad_norm": 2.0, "updates/skipped": 0, "time/step": 2, "time/update": 1}
    step |= {"throughput/tokens_per_second_per_device": 2100.4, **known}
    monkeypatch.setattr(Bench, "inputs", lambda *_: {})
    monkeypatch.setattr(Bench, "estimate", lambda *_: {"memory_gb": 46, "capacity_gb": 79, "fits": True})
    monkeypatch.setattr(Bench, "train", lambda *_, **__: [step, step])
    assert f"2,100 tokens a second a device, MFU {shown} (goal: 40% on H100s)" in run_case("throughput", bench)[1]


@pytest.mark.slow
def test_the_graphs_case_runs_on_the_stand_in_for_a_gpu(bench):
    result, details = on_standin(run_case, "graphs", bench)
    assert result == "ok" and "with graphs" in details, details
