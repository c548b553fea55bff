"""Compare `swiftrl check`'s memory estimate with the `memory/peak_gb` of two real steps.

python scripts/benchmark_memory.py [CASE ...]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = {
    "text-full": ["recipe=dpo_smollm", "model.lora=null", "data.train={pairs}", "train.prompts_per_step=2"],
    "image-lora": ["recipe=papo_smolvlm", "train.prompts_per_step=2"],
    "ppo": ["recipe=ppo_smolvlm", "model.lora=null", "model.freeze_vision=true", "train.prompts_per_step=4"],
}
TOLERANCE = 0.3


def write_pairs(path: Path) -> None:
    """About 400 tokens a pair."""
    rng = random.Random(0)
    words = ["river", "stone", "green", "under", "seven", "house", "light", "water"]
    sides = {"prompt": 100, "chosen": 150, "rejected": 120}
    rows = ({side: " ".join(rng.choices(words, k=length)) for side, length in sides.items()} for _ in range(4))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def swiftrl(*arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", "swiftrl", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure(case: str, folder: Path) -> tuple[float, float]:
    write_pairs(folder / "pairs.jsonl")
    arguments = [argument.format(pairs=folder / "pairs.jsonl") for argument in CASES[case]]
    arguments += ["train.steps=2", "data.eval=null", f"output_dir={folder / 'run'}"]
    estimate = json.loads(swiftrl("check", *arguments, "--json"))["memory_gb"]
    swiftrl("train", *arguments)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return estimate, max(json.loads(line)["memory/peak_gb"] for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print("| Run | Estimated GB | Measured GB | Error |\n|---|---|---|---|")
    errors = []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            estimate, measured = measure(case, Path(folder))
        errors.append(estimate / measured - 1)
        print(f"| {case} | {estimate:.2f} | {measured:.2f} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
