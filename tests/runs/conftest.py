import math
import random

import pytest
from PIL import Image, ImageDraw

from swiftrl.config.job import Job
from swiftrl.config.settings import Settings
from swiftrl.runs.directory import Run
from swiftrl.runs.records import ReliabilityBin, Sample, SampleGroup


def _set(tree, key, value):
    *parents, last = key.split(".")
    for parent in parents:
        tree = tree.setdefault(parent, {})
    tree[last] = value


@pytest.fixture
def job(tmp_path):
    """`job({"optim.lr": 0.1})`; `public` gives the written form of values that came from the environment."""

    def make(changes=None, public=None, **fields):
        base = {"output_dir": str(tmp_path / "run"), "model.path": "m", "data.train": "t", "trainer.name": "papo"}
        values = {}
        for key, value in (base | {"train.steps": 4} | (changes or {})).items():
            _set(values, key, value)
        settings = Settings(**values)
        written = settings.model_dump(mode="json")
        for key, value in (public or {}).items():
            _set(written, key, value)
        return Job(settings, written, **fields)

    return make


@pytest.fixture
def run(job):
    run = Run.open(job(), {"data.train": "a"})
    yield run
    run.close()


@pytest.fixture
def group():
    def make(text="three", row=0):
        image = Image.new("RGB", (800, 600), "white")
        for x in (80, 320, 560):
            ImageDraw.Draw(image).ellipse((x, 220, x + 160, 380), fill="teal")
        masked = image.copy()
        ImageDraw.Draw(masked).rectangle((0, 0, 400, 300), fill="black")
        prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": f"How many? {text}"}]}]
        samples = [
            Sample(
                "train.jsonl", row, prompt, f"I see {text}", [1, 2], [3, 4, 5], reward, 2 * reward - 1,
                {"accuracy": reward}, not reward, ["I", " see", f" {text}"], [0.0, 0.5, 2.0],
            )
            for reward in (1.0, 0.0)
        ]  # fmt: skip
        return SampleGroup(samples, [image], [masked])

    return make


@pytest.fixture
def made_up_run(job, group, tmp_path):
    """A finished run with made-up metrics that look healthy, but for `curves`: {name: function of the step}."""

    def make(name, changes=None, curves=None, text="three", steps=40):
        run = Run.open(job({"output_dir": str(tmp_path / name), "train.steps": steps} | (changes or {})), {})
        noise = random.Random(name)
        healthy = {"loss": lambda step: math.exp(-step / 30), "time/step": lambda step: 5 + noise.random()}
        if ranked := (changes or {}).get("trainer.name") == "rm":
            run.write_reliability([ReliabilityBin(p, p**1.3, 40) for p in (0.1, 0.3, 0.5, 0.7, 0.9)])
        else:
            healthy |= {
                "reward/mean": lambda step: 0.6 * step / steps + 0.2 * noise.random(),
                "entropy": lambda step: 1.0,
                "papo/perception_kl": lambda step: 0.2 + step / 100,
                "rollout/logprob_gap": lambda step: 1e-6,
            }
        for step in range(steps + 1):
            values = {key: curve(step) for key, curve in (healthy | (curves or {})).items()}
            if step:
                run.write_metrics({"step": step} | values)
            if step % (steps // 2) == 0:
                key = "loss" if ranked else "reward/mean"
                run.write_metrics({"step": step, f"eval/{key}": values[key]})
                run.write_samples(step, [group(text), group(row=1)], None if step else "")
        run.set_status("finished")
        run.close()
        return run.path

    return make
