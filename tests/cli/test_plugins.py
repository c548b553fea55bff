import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from swiftrl.cli.main import main
from swiftrl.config.methods import METHOD_SETTINGS
from swiftrl.engine.callbacks import CALLBACKS
from swiftrl.rewards.registry import REGISTERED
from tests.training import eval_metrics, pair_rows, prompt_rows, samples, step_metrics, without_report, write_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "simpo.py"
HOOKS = """
import json
import swiftrl

@swiftrl.register_reward("length")
def length(completion_ids, **_):
    return [100 + len(ids) for ids in completion_ids]

class Diary(swiftrl.Callback):
    def on_step(self, step, metrics):
        print(json.dumps(["step", step, metrics["reward/length"]]))
    def on_evaluation(self, step, metrics):
        print(json.dumps(["evaluation", step, metrics["eval/reward/length"]]))
    def on_save(self, step, folder):
        print(json.dumps(["save", step, folder.name if any(folder.glob("*.safetensors")) else "empty"]))

swiftrl.register_callback(Diary())
"""


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    with without_report():
        yield
    CALLBACKS.clear()
    REGISTERED.pop("length", None)
    METHOD_SETTINGS.pop("simpo", None)


def test_the_example_trainer_trains_evaluates_and_exports(tiny, tmp_path, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    rows, run = write_rows(tmp_path, pair_rows(4)), tmp_path / "run"
    given = [f"plugins=[{EXAMPLE}]", "trainer.name=simpo", "trainer.margin=1", f"model.path={tiny('llama')}"]
    given += [f"data.train={rows}", f"data.eval={rows}", "train.steps=3", "optim.lr=1e-2", f"output_dir={run}"]
    assert main(["train", *given, "train.max_tokens_per_microbatch=1"]) == 0

    model, means = AutoModelForCausalLM.from_pretrained(tiny("llama")), []
    for line in samples(run):
        ids, length = torch.tensor(line["prompt_ids"] + line["response_ids"]), len(line["response_ids"])
        logits = model(ids[None]).logits[0, -length - 1 : -1].detach()
        means.append(-torch.nn.functional.cross_entropy(logits, ids[-length:]))
    margins = 2 * (torch.stack(means[::2]) - torch.stack(means[1::2])) - 1
    assert step_metrics(run)[0]["loss"] == pytest.approx(float(-margins.sigmoid().log().mean()), abs=1e-5)
    first, last = eval_metrics(run)
    assert last["eval/loss"] < first["eval/loss"]

    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(last["eval/loss"], abs=1e-5)
    assert main(["export", str(run / "checkpoints" / "step-3"), str(tmp_path / "out")]) == 0
    assert "simpo" in (tmp_path / "out" / "README.md").read_text()


def test_a_plugins_reward_and_callbacks_are_reached(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("diary_hooks.py").write_text(HOOKS)
    rows = write_rows(tmp_path, prompt_rows(2))
    given = ["plugins=[diary_hooks.py]", "trainer.name=grpo", f"model.path={tiny('llama')}", "rewards.length={}"]
    given += [f"data.train={rows}", f"data.eval={rows}", "train.steps=2", "train.save_every=1"]
    assert main(["train", *given, "rollout.max_new_tokens=3", "rollout.ignore_eos=true"]) == 0
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('["')] == [
        ["evaluation", 0, 103],
        ["step", 1, 103],
        ["save", 1, "step-1"],
        ["step", 2, 103],
        ["evaluation", 2, 103],
        ["save", 2, "step-2"],
        ["save", 2, "final"],
    ]
