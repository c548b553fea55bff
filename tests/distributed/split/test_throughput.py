"""The operations behind `throughput/mfu` do not depend on how a job is spread."""

from unittest import mock

import pytest

from tests.distributed.jobs import LORA, command_lines
from tests.distributed.processes import on_ranks

PEAK = 1e12
LAYOUTS = [
    ("launch.strategy=ddp",),
    ("launch.strategy=fsdp2", "launch.context_parallel=2"),
    ("launch.strategy=fsdp2", "launch.tensor_parallel=2"),
]


def with_known_peak(several):
    with mock.patch("swiftrl.engine.step.peak_flops", return_value=PEAK):
        command_lines(several)


def operations(jobs, size, cases):
    arguments, runs = zip(*cases, strict=True)
    on_ranks(size, with_known_peak, arguments)
    lines = [run.lines[0] for run in runs]
    for line in lines:
        assert line["throughput/tokens_per_second_per_device"] == pytest.approx(line["tokens_per_second"] / size)
    return [line["throughput/mfu"] * line["time/update"] * PEAK * size for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), [("qwen2_5_vl", ()), ("qwen2_5_vl", LORA), ("qwen3_moe", ())])
def test_two_processes_count_the_operations_of_one(jobs, family, changes):
    def job(*layout, **options):
        return jobs.arguments("dpo", "train.steps=1", *changes, *layout, family=family, **options)

    (alone,) = operations(jobs, 1, [job()])
    spread = [*(job(*layout) for layout in LAYOUTS), job(strategy="zero3")]
    assert operations(jobs, 2, spread) == pytest.approx([alone] * len(spread))
