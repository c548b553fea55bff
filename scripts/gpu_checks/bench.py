"""What a case works with: random models, rows, and swiftrl's command line."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpu_checks.processes import first_error

PLUGIN = Path(__file__).with_name("plugin.py")
# The real model's head sizes, so that the same attention kernels are chosen.
SMALL_MODEL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.05,
    "tie_word_embeddings": True,
    "vision": {"hidden_size": 160, "initializer_range": 0.05},
}
# A key head for each of two processes, and a vocabulary that they share unevenly.
SPLIT_MODEL = SMALL_MODEL | {"vocab_size": 513, "num_key_value_heads": 2}

Overrides = dict[str, Any]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


@dataclass(frozen=True)
class Bench:
    models: str
    """A folder that may outlive the command."""
    work: str
    """A folder of this command's own, so that no case finds an earlier command's finished run."""
    small: bool
    """Whether the small model stands in for the large one."""
    processes: int
    gpu_gb: float
    """Of the smallest GPU; 0 on a CPU."""

    def inputs(self, large: bool, rows_a_process: int = 2) -> Overrides:
        """The model and the rows, which are written when first asked for."""
        large = large and not self.small
        size = "large" if large else "small"
        rows = Path(self.work, f"{size}-rows")
        _write_rows(rows, rows_a_process * self.processes, 868 if large else 56)
        return {"model.path": self.model(size), "data.train": rows / "rows.jsonl", "plugins": PLUGIN}

    def model(self, kind: str) -> Path:
        if not (model := Path(self.models, f"random-{kind}-model")).exists():
            from random_models import QWEN2_5_VL_3B, save_random_model

            config = {"small": SMALL_MODEL, "split": SPLIT_MODEL, "large": QWEN2_5_VL_3B}[kind]
            # Renamed once whole, since a case may be killed while it writes.
            partial = tempfile.mkdtemp(prefix="partial-", dir=self.models)
            save_random_model("qwen2_5_vl", partial, **config).rename(model)
        return model

    def estimate(self, settings: Overrides) -> dict[str, Any]:
        """What `swiftrl check --json` prints."""
        done = subprocess.run(_command("check", settings, "--json"), capture_output=True, text=True)
        print(done.stderr, end="", flush=True)
        require(done.returncode == 0, f"swiftrl check: {first_error(done.stderr, done.returncode)}")
        return json.loads(done.stdout)

    def train(self, name: str, settings: Overrides, ends_with: str = "", **variables: str) -> list[dict[str, float]]:
        """Each step's metrics. A run that is meant to end early prints `ends_with`."""
        run, lines = Path(self.work, name), []
        command = _command("train", settings | {"output_dir": run})
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=os.environ | variables
        ) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        output = "".join(lines)
        if not (ends_with and ends_with in output):
            require(process.returncode == 0, first_error(output, process.returncode))
            require(not ends_with, f'the run did not end with "{ends_with}"')
        steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        # JSON has no NaN.
        return [{key: math.nan if value is None else value for key, value in step.items()} for step in steps]


def _command(verb: str, settings: Mapping[str, Any], *flags: str) -> list[str]:
    values = {key: value if isinstance(value, str | Path) else json.dumps(value) for key, value in settings.items()}
    words = [verb, *(f"{key}={value}" for key, value in values.items()), *flags]
    print("$ swiftrl", *words, flush=True)
    return [sys.executable, "-m", "swiftrl", *words]


def _write_rows(folder: Path, count: int, side: int) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file, (folder / "conversations.jsonl").open("w") as conversations:
        for row in range(count):
            pixels = np.random.default_rng(row).integers(0, 256, (side, side + 28 * (row % 2), 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{row}.png")
            line = {"prompt": "How many circles are in the image?", "images": [f"{row}.png"], "answer": "3"}
            print(json.dumps(line | {"chosen": "Three circles.", "rejected": "None."}), file=file)
            seen = [{"type": "image", "image": f"{row}.png"}]
            turns = [("tool_call", '{"name": "look"}'), ("tool_response", seen), ("assistant", "Three circles.")]
            completion = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps(line | {"completion": completion}), file=conversations)
