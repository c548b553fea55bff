"""Mistakes in the data are told before torch is imported, in the full scan's words."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from swiftrl.api import preflight
from swiftrl.api.check.data_mistakes import refuse_data_mistakes
from swiftrl.api.check.dry_run import run_check
from swiftrl.api.fingerprints.job import job_fingerprints
from swiftrl.config.compose.composer import compose
from swiftrl.data import early_scan
from swiftrl.data.faults import BadRow
from swiftrl.messages import UserError
from swiftrl.runs.directory import Run

GOOD = '{"prompt": "hello", "answer": "1"}\n'
NO_IMAGE = '{"prompt": "hello", "answer": "1", "image": "gone.png"}\n'
FILES = {
    "good.jsonl": GOOD * 3,
    "broken.jsonl": GOOD + '{"prompt": "hel\n',
    "broken.csv": 'prompt,answer\nhello,1\n"hello,2\n',
    "broken.parquet": "PAR1 and no more",
    "empty.jsonl": "",
    "layout.jsonl": '{"foo": "hello", "bar": 1}\n',
    "no_answer.jsonl": '{"prompt": "hello"}\n',
    "no_prompt.jsonl": GOOD + '{"answer": "1"}\n',
    "no_image.jsonl": GOOD + NO_IMAGE,
}
MISTAKEN_FILES = [name for name in ("gone.jsonl", *FILES) if name != "good.jsonl"]
MISTAKES = [
    *([f"data.train={name}"] for name in MISTAKEN_FILES),
    ["data.train=good.jsonl", "data.eval=broken.jsonl"],
    ["data.train={a:{path:layout.jsonl,columns:{prompt:query}}}"],
    ["data.train=layout.jsonl", "data.on_bad_row=skip"],
    ["data.train=builtin:countign"],
]
GRPO = ["model.path=m", "trainer.name=grpo", "rewards.accuracy={}"]
FRESH_PROCESS = """
import contextlib, io, json, sys
import swiftrl
from swiftrl.cli.main import main

commands, said = json.loads(sys.argv[1]), []
for arguments in commands:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert main(arguments) == 2
    said.append(stderr.getvalue())
rows = [{"prompt": "a"}, {"prompt": True}]
for call in (swiftrl.train, swiftrl.check, swiftrl.evaluate):
    try:
        call(*commands[0][1:4], overrides={"data.train": "good.jsonl", "data.eval": rows})
    except swiftrl.UserError as error:
        said.append(str(error))
print(json.dumps([said, sorted({"torch", "transformers"} & set(sys.modules))]))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWIFTRL_CACHE", str(tmp_path / "cache"))
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def reads(monkeypatch):
    """The places of the rows that the early scan reads."""
    places, real = [], early_scan._fault
    monkeypatch.setattr(early_scan, "_fault", lambda *args: places.append(args[1].place) or real(*args))
    return places


def early(*arguments, train=True):
    job = compose([*GRPO, *arguments])
    refuse_data_mistakes(job.settings, train, job)


def test_every_command_refuses_before_torch_is_imported_or_a_process_started():
    commands = [["train", *GRPO, "launch.processes=2", f"data.train={name}"] for name in MISTAKEN_FILES]
    commands += [["check", *GRPO, "data.train=no_image.jsonl"], ["eval", *GRPO, "data.eval=no_image.jsonl"]]
    result = subprocess.run([sys.executable, "-c", FRESH_PROCESS, json.dumps(commands)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    said, imported = json.loads(result.stdout)
    assert imported == [] and not Path("runs").exists()
    words = [*MISTAKEN_FILES, *["gone.png"] * 2, *["line 2: prompt must be text"] * 3]
    assert all(word in message for word, message in zip(words, said, strict=True)), said


@pytest.mark.parametrize("mistake", MISTAKES, ids=" ".join)
def test_the_message_is_the_full_scans(tiny, mistake):
    with pytest.raises(UserError) as quick:
        early(*mistake)
    with pytest.raises(UserError) as full:
        run_check(compose([*GRPO, f"model.path={tiny('qwen2')}", *mistake]).settings)
    assert str(quick.value) == str(full.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ["data.train=no_image.jsonl", "data.on_bad_row=skip"],
        ["data.train='broken.jsonl[:1]'"],
        ["data.train=builtin:counting"],
        ["data.train=[good.jsonl,no_answer.jsonl]"],
        ["data.train=[no_answer.jsonl,org/set]", "data.eval=org/set"],
    ],
)
def test_what_may_train_passes_in_silence(arguments, monkeypatch, caplog):
    monkeypatch.delattr("swiftrl.data.opening.open_hub")
    early(*arguments)
    assert caplog.messages == []


def test_large_sets_archives_and_truncated_images_are_left_to_the_full_scan(monkeypatch):
    Image.effect_noise((64, 64), 50).save("whole.jpg")
    Path("gone.png").write_bytes(Path("whole.jpg").read_bytes()[:-500])
    early("data.train=no_image.jsonl")
    early("data.train=good.jsonl", "data.image_root=absent.zip")
    monkeypatch.setattr("swiftrl.api.check.data_mistakes.LARGEST_SET", 10)
    early("data.train=broken.jsonl")


def test_a_users_reward_file_is_not_run():
    Path("mine.py").write_text("raise SystemExit")
    early("data.train=good.jsonl", "rewards.mine.fn=mine.py:score")


def test_an_evaluation_reads_the_training_rows_only_for_a_share_of_them():
    early("data.train=gone.jsonl", "data.eval=good.jsonl", train=False)
    with pytest.raises(UserError, match="line 2"):
        early("data.train=broken.jsonl", "data.eval=0.5", train=False)


def test_a_layouts_warning_is_given_only_with_a_mistake(caplog):
    arguments = ["data.train=good.jsonl", "data.columns.prompt=query"]
    early(*arguments)
    assert caplog.messages == []
    with pytest.raises(UserError):
        early(*arguments, "data.eval=empty.jsonl")
    assert len(caplog.messages) == 1 and "no column 'query'" in caplog.text


def test_out_of_time_it_reads_the_first_rows_and_still_finds_a_broken_line(monkeypatch, reads):
    monkeypatch.setattr("swiftrl.api.check.data_mistakes.SECONDS", 0)
    Path("long.jsonl").write_text(GOOD * 600 + NO_IMAGE + "{\n")
    early("data.train='long.jsonl[:601]'")
    assert len(reads) == early_scan.LEAST_ROWS
    with pytest.raises(UserError, match="line 602"):
        early("data.train='long.jsonl[300:]'")


def test_rows_are_read_again_only_once_an_image_has_changed(reads):
    Path("gone.png").write_bytes(b"P1 1 1 0 ")
    early("data.train=no_image.jsonl")
    early("data.train=no_image.jsonl")
    assert reads == ["line 1", "line 2"]
    Path("gone.png").unlink()
    with pytest.raises(UserError, match="not found"):
        early("data.train=no_image.jsonl")


def test_a_row_that_is_bad_only_under_a_chat_template_waits_for_the_tokenizer(monkeypatch):
    def refuse(text):
        raise BadRow("no turns")

    monkeypatch.setattr("swiftrl.data.rows.exchange.transcript_turns", refuse)
    row = {side: f"\n\nHuman: hi\n\nAssistant: {side}" for side in ("chosen", "rejected")}
    Path("pairs.jsonl").write_text(json.dumps(row))
    refuse_data_mistakes(compose(["model.path=m", "trainer.name=dpo", "data.train=pairs.jsonl"]).settings, True)


def test_a_finished_run_passes_unless_it_is_to_go_on():
    arguments = ["data.train=broken.jsonl", "output_dir=run", "train.steps=1"]
    job = compose([*GRPO, *arguments, "data.on_bad_row=skip"])
    with job_fingerprints(job.settings) as (digests, contents):
        run = Run.open(job, digests, contents)
    run.write_metrics({"step": 1, "loss": 0.0})
    run.set_status("finished")
    run.close()
    early(*arguments)
    with pytest.raises(UserError, match="line 2"):
        early(*arguments, "train.steps=2")


def test_a_rank_or_a_node_leaves_the_data_to_the_whole_job(monkeypatch):
    monkeypatch.setattr(preflight, "check_machine", lambda settings: None)
    arguments = [*GRPO, "data.train=broken.jsonl"]
    preflight.check_training(compose([*arguments, "launch.nodes=2", "launch.address=localhost:1"]))
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    preflight.check_training(compose(arguments))
