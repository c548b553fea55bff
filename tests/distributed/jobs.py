"""Small training jobs on mixed image and text rows, and what they leave behind."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from swiftrl.cli.main import main
from swiftrl.runs.paths import checkpoints
from swiftrl.runs.tensor_files import read_tensors
from tests.distributed.processes import on_ranks

REWARDS = """
import os, time
from pathlib import Path


def varied(prompts, completion_ids, trainer_state, **_):
    if (gate := os.environ.get("TEST_GATE")) and trainer_state.global_step >= 1:
        Path(f"{gate}-{os.environ.get('RANK', 0)}").write_text(str(os.getpid()))
        time.sleep(3600)
    if os.environ.get("TEST_BAD_RANK", "none") in ("all", os.environ.get("RANK")):
        return [1.0]
    return [sum(ids) % 7 / 6 for ids in completion_ids]


def often_tied(completion_ids, **_):
    return [float(sum(ids) % 5 == 0) for ids in completion_ids]
"""
METHODS = {
    "papo": ["rollout.group_size=4", "trainer.kl_coef=0.1", "trainer.perception.coef=0.5"],
    "grpo": ["rollout.group_size=4", "trainer.kl_coef=0.1"],
    "ppo": [],
    "dpo": [],
    "rm": [],
    "sft": [],
}
LORA = ("model.lora.r=4",)
ADAMW = ("optim.name=adamw", "optim.lr=1e-3", "optim.schedule=linear")


def spread(cases, default):
    """All of the cases, of which those in `default` are not slow."""
    assert set(default) <= set(cases)
    return [pytest.param(*case, marks=() if case in default else pytest.mark.slow) for case in cases]


def write_files(folder):
    """Eight rows; the even ones have an image, each of another size."""
    layouts = {"prompts": [], "pairs": [], "ranked": [], "conversations": []}
    for row in range(8):
        prompt = {"prompt": f"hello {row}" + " world" * row}
        if row % 2 == 0:
            pixels = np.random.default_rng(row).integers(256, size=(56, 56 + 14 * row, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{row}.png")
            prompt["images"] = [f"{row}.png"]
        responses = ["the" + " many" * row, "circles", f"no {row} image"]
        layouts["prompts"].append(prompt | {"answer": "1"})
        layouts["pairs"].append(prompt | {"chosen": responses[0], "rejected": responses[1]})
        layouts["ranked"].append(prompt | {"responses": responses, "scores": [1.0, 0.0, 0.5]})
        # Rows 1 and 5 have an image only in a tool's result.
        seen = [{"type": "image", "image": f"{row - 1}.png"}] if row % 4 == 1 else "nothing"
        turns = [("tool_call", '{"name": "look"}'), ("tool_response", seen), ("assistant", responses[0])]
        layouts["conversations"].append(prompt | {"completion": [{"role": r, "content": c} for r, c in turns]})
    for name, rows in layouts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        text = [{key: value for key, value in row.items() if key != "images"} for row in rows]
        (folder / f"text-{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in text))
    (folder / "rewards.py").write_text(REWARDS)
    # By default DeepSpeed would keep all of a small model's weights whole.
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage3_param_persistence_threshold": 32}}))


@dataclass(frozen=True)
class Trained:
    path: Path

    @property
    def lines(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def results(self):
        """The metrics that do not depend on the machine."""
        varying = ("time/", "memory/", "throughput/", "tokens_per_second")
        return [{key: value for key, value in line.items() if not key.startswith(varying)} for line in self.lines]

    @property
    def state(self):
        return dict(read_tensors(checkpoints(self.path)[-1]))

    @property
    def saved_steps(self):
        return [int(folder.name.removeprefix("step-")) for folder in checkpoints(self.path)]

    @property
    def status(self):
        return json.loads((self.path / "run.json").read_text())["status"]

    @property
    def samples(self):
        files = sorted((self.path / "samples").iterdir())
        rows = [json.loads(line) | {"file": file.name} for file in files for line in file.read_text().splitlines()]
        return [(row["file"], row["row"], row["response_ids"]) for row in rows]


def command_line(arguments):
    if code := main(["train", *arguments]):
        raise SystemExit(code)


def command_lines(several):
    for arguments in several:
        command_line(arguments)


class Jobs:
    def __init__(self, tiny, folders):
        self.tiny, self.folders = tiny, folders
        self.files = folders.mktemp("files")
        write_files(self.files)
        self._done = {}

    def data(self, method, family="qwen2_5_vl"):
        layout = {"dpo": "pairs", "rm": "ranked", "sft": "conversations"}.get(method, "prompts")
        return self.files / f"{'text-' * (family in ('llama', 'gpt2', 'qwen3_moe'))}{layout}.jsonl"

    def arguments(self, method, *overrides, strategy="ddp", family="qwen2_5_vl"):
        """For a new output_dir, and what will be there."""
        folder = self.folders.mktemp("run")
        arguments = [
            f"trainer.name={method}",
            f"model.path={self.tiny(family)}",
            f"data.train={self.data(method, family)}",
            f"output_dir={folder}",
            f"launch.strategy={strategy}",
            *("data.shuffle=false", "train.steps=2", "train.prompts_per_step=3", "log.samples=-1"),
            *("optim.name=sgd", "optim.lr=0.05"),
            *METHODS[method],
        ]
        if method not in ("dpo", "rm", "sft"):
            arguments += ["rollout.max_new_tokens=4", f"rewards.mine.fn={self.files / 'rewards.py'}:varied"]
        if strategy == "zero3":
            arguments.append(f"launch.deepspeed_config={self.files / 'zero3.json'}")
        by_key = {argument.partition("=")[0]: argument for argument in (*arguments, *overrides)}
        return list(by_key.values()), Trained(folder)

    def train(self, method, *overrides, size=1, **options):
        """An unbroken run, made once."""
        options = {"strategy": "ddp", "family": "qwen2_5_vl"} | options
        key = (method, overrides, size, *options.values())
        if key not in self._done:
            arguments, trained = self.arguments(method, *overrides, **options)
            on_ranks(size, command_line, arguments)
            self._done[key] = trained
        return self._done[key]


def assert_equal(run, expected):
    """Up to the rounding of sums taken in another order."""
    assert run.samples == expected.samples
    for line, expected_line in zip(run.results, expected.results, strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4, abs=1e-5)
    assert max(line.get("grad_norm", 0) for line in expected.lines) > 0.01
    torch.testing.assert_close(run.state, expected.state, rtol=0, atol=1e-5)


def assert_identical(run, expected):
    assert run.status == "finished"
    assert (run.samples, run.results) == (expected.samples, expected.results)
    torch.testing.assert_close(run.state, expected.state, rtol=0, atol=0)
