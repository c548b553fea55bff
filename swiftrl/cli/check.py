"""`swiftrl check`."""

import argparse
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from swiftrl.api.preflight import check_dry_run
from swiftrl.config.secrets import redact
from swiftrl.messages import UserError
from swiftrl.runs.revised_recipes import compose_run

if TYPE_CHECKING:
    from swiftrl.api.check.dry_run import CheckResult

# A row's text must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="swiftrl check",
        usage="swiftrl check [recipe=NAME | recipe=./mine.yaml] [key=value ...] [--json] [--gpu-gb GB]",
        description="Read the data, try the rewards and estimate the memory of a run, without loading weights.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--gpu-gb", type=float, metavar="GB", help="estimate for launch.processes GPUs of this size")
    options, rest = parser.parse_known_args(arguments)
    if options.gpu_gb is not None and not 0 < options.gpu_gb < math.inf:
        raise UserError("--gpu-gb is the memory of one GPU, such as 80.")
    # Whatever a plugin or a reward prints is no part of the result.
    with redirect_stdout(sys.stderr):
        job = compose_run(rest)
        check_dry_run(job.settings)

        from swiftrl.api.check.dry_run import check_job

        findings = check_job(job, options.gpu_gb)
    if options.json:
        print(findings.as_json(), end="")
    else:
        text = redact("\n".join([*_data(findings), *_tools(findings), *_rewards(findings), *_memory(findings)]))
        print(_CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text))
    return 0


def _data(found: "CheckResult") -> Iterator[str]:
    yield f"Data\n  {found.rows:,} rows to train on"
    for name, rows in found.eval_rows.items():
        yield f"  {rows:,} rows to evaluate on" + (f" in {name}" if name else "")
    yield from (f"  {rows:,} left out: {reason}" for reason, rows in found.left_out.items())
    for name, lengths in found.tokens.items():
        yield f"  {name} tokens: " + ", ".join(f"{which} {length:,}" for which, length in lengths.items())
    for name, example in ({name: own.example for name, own in found.sets.items()} or {"": found.example}).items():
        yield from _example(example, f" ({name})" if name else "", bool(found.tools))
    yield "Batches"
    yield from (f"  {line}" for line in found.batches)


def _example(example: dict[str, Any], label: str, has_tools: bool) -> Iterator[str]:
    sizes = "".join(f" and a {width}x{height} image" for width, height in example["images"])
    yield f"\n{example['source']} row {example['row']}{label}, as the model sees it"
    yield f"  The prompt has {example['prompt_tokens']:,} tokens{sizes}. The trained part is between [[ and ]].\n"
    for response in example["responses"]:
        yield f"{example['prompt']}{response['marked']}"
        score = "" if response["score"] is None else f", score {response['score']}"
        yield f"  ^ {response['tokens']} tokens{score}\n"
    if not example["responses"]:
        sampled = "[[each sampled turn]], and not the results between turns" if has_tools else ""
        yield f"{example['prompt']}{sampled or '[[each sampled response]]'}\n"


def _tools(found: "CheckResult") -> Iterator[str]:
    if found.tools:
        yield "\nTools, each with the schema that the model gets"
    for tool in found.tools:
        yield f"  {tool['signature']}" + (f", in {tool['environment']}" if tool["environment"] else "")
        yield f"    {json.dumps(tool['schema'], ensure_ascii=False)}"


def _rewards(found: "CheckResult") -> Iterator[str]:
    if found.rewards or found.untried_rewards:
        yield "\nRewards, on those rows" if found.sets else "\nRewards, on that row"
    for name, trials in ({name: own.rewards for name, own in found.sets.items()} or {"": found.rewards}).items():
        for trial in trials:
            yield f"  {trial.name}" + (f" ({name})" if name else "")
            yield f"    gold:  {trial.gold_score} for {trial.gold_response!r}"
            yield f"    wrong: {trial.wrong_score} for {trial.wrong_response!r}"
    yield from (f"  {name}: a reward model, which is not loaded here" for name in found.untried_rewards)


def _layouts(found: "CheckResult") -> Iterator[str]:
    rows: dict[str, dict[int, float]] = {}
    for layout in found.memory_gb_by_layout:
        title = f"{layout['strategy']}, tensor {layout['tensor']}"
        rows.setdefault(title, {})[layout["context"]] = layout["memory_gb"]
    if all(layout["context"] == layout["tensor"] == 1 for layout in found.memory_gb_by_layout):
        return
    contexts = sorted(set().union(*rows.values()))
    yield "  By layout, where the other devices are data ranks:"
    yield f"    {'context':16}" + "".join(f"{context:8}" for context in contexts)
    for title, peaks in rows.items():
        yield f"    {title:16}" + "".join(f"{peaks[size]:8.1f}" if size in peaks else f"{'-':>8}" for size in contexts)


def _memory(found: "CheckResult") -> Iterator[str]:
    phases = found.memory_gb_by_phase
    yield f"\nMemory a device, in GB, on {found.hardware}"
    yield f"  {found.weights['trained']:,} of the model's {found.weights['total']:,} weights are trained."
    if active := found.weights.get("active"):
        yield f"  A token goes through {active:,} of them, but every expert is held."
    yield f"  {'':16}" + "".join(f"{phase:>9}" for phase in phases)
    for part in dict.fromkeys(part for parts in phases.values() for part in parts):
        yield f"  {part:16}" + "".join(f"{p[part]:9.2f}" if part in p else f"{'-':>9}" for p in phases.values())
    yield f"  {'total':16}" + "".join(f"{sum(parts.values()):9.2f}" for parts in phases.values())
    yield "  By launch.strategy: " + ", ".join(f"{name} {gb:.1f}" for name, gb in found.memory_gb_by_strategy.items())
    yield from _layouts(found)
    verdict = "It will not fit" if not found.fits else "It barely fits" if found.remedies else "It fits"
    yield f"  {verdict}: about {found.memory_gb:.1f} GB of {found.capacity_gb:.0f}."
    for suggestion in found.remedies:
        yield f"    {suggestion.memory_gb:6.1f} GB with {suggestion.change}" + (
            "" if suggestion.fits else " (not enough alone)"
        )
    if not found.fits:
        yield "    Shorter rows take less too: data.max_prompt_tokens, data.max_pixels, rollout.max_new_tokens."
    if found.missing_here:
        yield "\nThis machine cannot train it as it is"
        yield from (f"  {line}" for missing in found.missing_here for line in missing.splitlines())
