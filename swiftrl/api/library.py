"""The functions that `import swiftrl` offers."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swiftrl.api.evaluate.target import find_targets
from swiftrl.api.notes import showing_notes
from swiftrl.api.preflight import check_dry_run, check_training
from swiftrl.api.python_values import plain_overrides
from swiftrl.api.saved_run import find_saved_run
from swiftrl.config.secrets import hiding_secrets
from swiftrl.config.settings import Settings
from swiftrl.messages import UserError
from swiftrl.runs.revised_recipes import compose_run

if TYPE_CHECKING:
    from swiftrl.rewards.reward_model import RewardModel


def train(*arguments: str, overrides: Mapping[str, Any] | None = None) -> Path:
    """Train in this process, or in the job that it is a rank of, and return the run directory.

    `arguments` are the command line's, such as "recipe=papo_smolvlm". `overrides` holds typed values by dotted key,
    and also a `datasets.Dataset` or a list of rows for a source, and a function for a reward, a tool or an interaction.
    """
    with showing_notes(), hiding_secrets(), plain_overrides(overrides) as values:
        job = compose_run(arguments, values)
        check_training(job)

        from swiftrl.api.train import run_training

        return run_training(job)


def evaluate(
    *arguments: str | Path, overrides: Mapping[str, Any] | None = None, corrupt_images: bool = True
) -> dict[str, Any]:
    """Score a model in this process, or in the job that it is a rank of, and return what `swiftrl eval --json` prints.

    `arguments` are a run or a checkpoint, or several to compare, and then any "key=value"; or those of `train`.
    """
    with showing_notes(), hiding_secrets(), plain_overrides(overrides) as values:
        targets = find_targets(arguments, values)

        from swiftrl.api.evaluate.comparison import evaluate_targets

        return evaluate_targets(targets, corrupt_images)


def check(*arguments: str, overrides: Mapping[str, Any] | None = None, gpu_gb: float | None = None) -> dict[str, Any]:
    """Try all of `train` that needs no weights, and return what `swiftrl check --json` prints."""
    if gpu_gb is not None and not 0 < gpu_gb < math.inf:
        raise UserError("gpu_gb is the memory of one GPU, such as 80.")
    with showing_notes(), hiding_secrets(), plain_overrides(overrides) as values:
        job = compose_run(arguments, values)
        check_dry_run(job.settings)

        from swiftrl.api.check.dry_run import check_job

        return dict(json.loads(check_job(job, gpu_gb).as_json()))


def export(source: str | Path, out: str | Path, dtype: str | None = None) -> Path:
    """Write the model of a run, its best/ or a checkpoint as one merged folder, and return that."""
    from swiftrl.api.export import export

    if dtype not in (None, "float32", "bfloat16"):
        raise UserError(f'dtype is "float32", "bfloat16" or None, not {dtype!r}.')
    with showing_notes(), hiding_secrets():
        export(find_saved_run(source), Path(out), dtype)
    return Path(out).expanduser()


def report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Write one HTML page about a run, or comparing several, and return it: by default report.html in the first."""
    from swiftrl.runs.report import write_report

    if not runs or not all(isinstance(run, str | Path) for run in runs):
        raise UserError("report takes one run directory or more, as in swiftrl.report(first, second).")
    with showing_notes(), hiding_secrets():
        return write_report([Path(run) for run in runs], None if out is None else Path(out))


def load_reward_model(
    path: str | Path, device: str | None = None, dtype: str = "auto", trust_remote_code: bool = False
) -> "RewardModel":
    """Load the final/ of an rm run, or a public sequence classifier. Call `.score(prompt, images, responses)` on it."""
    import torch

    from swiftrl.distributed.devices import default_device
    from swiftrl.distributed.strategies.factory import make_strategy
    from swiftrl.distributed.world import World
    from swiftrl.models.forward.batching import TokenBudget
    from swiftrl.models.load.load_model import compute_dtype
    from swiftrl.rewards.reward_model import RewardModel

    world = World(device=torch.device(device) if device else default_device())
    settings = Settings.model_validate(
        {"model": {"path": str(path), "dtype": dtype}, "data": {}, "trainer": {"name": "rm"}}
    )
    strategy = make_strategy(settings, world, compute_dtype(settings.model, world.device))
    return RewardModel(str(path), strategy, TokenBudget(4096, 4096), trust_remote_code)
