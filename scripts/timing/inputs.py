"""The model and the rows of a work. What has to be made goes in a folder that both sides read."""

import json
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoTokenizer

from swiftrl.data.encode.chat.tool_format import tool_template
from timing.scale_models import BYTES_A_TOKEN, SCALE_MODELS
from timing.work import Work


def model_path(work: Work, folder: Path) -> str:
    if work.model not in SCALE_MODELS:
        return work.model
    if not (saved := folder / work.model).exists():
        from random_models import save_random_model

        save_random_model(work.model, saved, **SCALE_MODELS[work.model])
    return str(saved)


def tool_template_file(work: Work, folder: Path) -> Path:
    """The chat template that swiftrl makes of one that drops tools, which TRL would refuse."""
    tokenizer, file = AutoTokenizer.from_pretrained(work.model), folder / "tools.jinja"
    template = tool_template(tokenizer, tokenizer.chat_template, False, {})
    assert template is not None
    file.write_text(template.source, encoding="utf-8")
    return file


def _read(work: Work, data: Path, split: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (data / work.data / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()]


def _resized(image: str, side: int, folder: Path) -> str:
    file = folder / f"{side}-{Path(image).stem}.png"
    Image.open(image).convert("RGB").resize((side, side)).save(file)
    return str(file)


def _spread_by_length(conversations: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """At equal steps through their order by length, from the longest to the shortest."""
    ordered = sorted(conversations, key=lambda row: -len(row["prompt"] + row["completion"]))
    return [ordered[index * (len(ordered) - 1) // max(1, count - 1)] for index in range(count)]


def rows(work: Work, data: Path, folder: Path) -> list[dict[str, Any]]:
    """One step's rows: the file's first with distinct prompts, or for sft a spread. Every step trains on these."""
    chosen: dict[str, dict[str, Any]] = {}
    for given in _read(work, data, "train"):
        prompt = given.get("prompt") or given.get("question") or given["problem"].removeprefix("<image>")
        if work.model in SCALE_MODELS:
            prompt = prompt[: len(prompt) // BYTES_A_TOKEN]  # As many tokens as the real model would read.
        row = {"prompt": prompt} | {k: given[k] for k in ("chosen", "rejected", "responses", "scores") if k in given}
        if work.trainer == "sft":
            row = {"prompt": prompt, "completion": given.get("chosen") or given["answer"]}
        if "images" in given:
            row["images"] = [str((data / work.data / name).resolve()) for name in given["images"]]
            if work.trainer == "dpo":
                wrong = next(o for o in prompt.rpartition("Options: ")[2].split(", ") if o != given["answer"])
                row |= {"chosen": f"The answer is {given['answer']}.", "rejected": f"The answer is {wrong}."}
        if len(set(row.get("scores", (0, 1)))) > 1:
            chosen.setdefault(prompt + str(row.get("images")), row)
    if work.trainer == "sft":
        return _spread_by_length(list(chosen.values()), work.prompts)
    first = list(chosen.values())[: work.prompts]
    if side := work.image_side:
        return [row | {"images": [_resized(image, side, folder) for image in row["images"]]} for row in first]
    return first


def system_prompt(work: Work, data: Path) -> str | None:
    """Worked examples from the test split, cut to the work's length."""
    if not work.system_tokens:
        return None
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    text = "\n\n".join("Question: {question}\nAnswer: {answer}".format(**row) for row in _read(work, data, "test"))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)[: work.system_tokens])
