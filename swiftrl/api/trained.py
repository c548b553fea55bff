"""The model that a user means by a run directory or a checkpoint, with the settings that it was trained under."""

import glob
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from swiftrl.config.compose import compose
from swiftrl.config.job import Job
from swiftrl.config.recipe_file import dump_recipe
from swiftrl.messages import UserError, log
from swiftrl.runs.layout import checkpoints, locate, read_record, step_of

_PATH_KEYS = (
    "model.path", "trainer.ref_path", "trainer.critic.path", "rewards.*.model", "launch.deepspeed_config",
    "data.image_root", "data.chat_template", "data.prompt_template",
)  # fmt: skip
_SOURCE_KEYS = ("data.train", "data.eval")
_CODE_KEYS = ("plugins", "rewards.*.fn")
# How many processes there were, and where they met, was a matter of the machine that trained.
_MACHINE_KEYS = ("processes", "nodes", "node_rank", "address")


@dataclass(frozen=True)
class Trained:
    run: Path
    step: int
    final: Path | None
    """None where a checkpoint is meant."""
    checkpoint: Path | None
    """That of `step`, unless it has been deleted."""
    record: dict[str, Any]

    def recipe(self) -> dict[str, Any]:
        """config.yaml as it is written: values from the environment are unresolved."""
        path = self.run / "config.yaml"
        try:
            values = yaml.safe_load(path.read_bytes())
        except (OSError, yaml.YAMLError):
            values = None
        if not isinstance(values, dict) or not {"model", "trainer"} <= values.keys():
            raise UserError(f"{path} is missing or damaged, so the run's settings are not known. Restore it.")
        return values

    def job(self, arguments: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Job:
        """The run's settings for use here and now. Paths in `arguments` start from the working directory, as always."""
        if any(argument.lstrip("+").startswith("recipe=") for argument in arguments) or "recipe" in (overrides or {}):
            raise UserError(f"{self.run} brings its own settings. Give a run or a recipe, not both.")
        values: dict[str, Any] = self.recipe() | {"output_dir": None, "requires": None}
        values["launch"] = {key: v for key, v in values.get("launch", {}).items() if key not in _MACHINE_KEYS}
        origin = self.record.get("working_directory", os.getcwd())
        if origin != os.getcwd():
            _anchor_paths(values, origin)
        with TemporaryDirectory() as folder:
            recipe = Path(folder, "config.yaml")
            recipe.write_text(dump_recipe(values), encoding="utf-8")
            try:
                return compose(arguments, {**(overrides or {}), "recipe": recipe})
            except UserError as error:
                copy = rf"{re.escape(str(recipe))}( line \d+)?"
                raise UserError(re.sub(copy, lambda _: str(self.run / "config.yaml"), str(error))) from None


def find_trained(path: str | Path) -> Trained:
    path = Path(path).expanduser()
    if path.name == "final" and (path.parent / "run.json").is_file():
        path = path.parent
    elif any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise UserError(f"{path} is a model, not a run. Give its run directory, or score it with model.path={path}.")
    located = locate(path)
    run, record, checkpoint = located.run, read_record(located.run), located.checkpoint
    if checkpoint is None and (run / "final").is_dir():
        step = record.get("final_step", 0)
        if record["status"] != "finished":
            log.warning("%s is being extended; its final model is still that of step %d.", run, step)
        return Trained(
            run, step, run / "final", next((c for c in checkpoints(run) if step_of(c) == step), None), record
        )
    if checkpoint is None:
        if not checkpoints(run):
            raise UserError(f"{run} has neither a final model nor a checkpoint. Train it on, with the same command.")
        checkpoint = checkpoints(run)[-1]
        log.warning("%s has no final model, so its newest checkpoint is used: %s.", run, checkpoint.name)
    return Trained(run, step_of(checkpoint) or 0, None, checkpoint, record)


def _anchor_paths(values: dict[str, Any], origin: str) -> None:
    """Make relative paths start where the run was started. One that is not there is left to be looked for here."""

    def exists(text: str) -> bool:
        return os.path.exists(os.path.join(origin, text))

    def path(text: str) -> str:
        return os.path.join(origin, text) if text not in ("", "auto") and exists(text) else text

    def source(text: str) -> str:
        name = re.sub(r"(@[^@:/]+)?(:[\w.+-]+)?(\[[-\d%\s]*:[-\d%\s]*\])?$", "", text, count=1)
        if text.startswith("builtin:"):
            return text
        if exists(text) or exists(name):
            return os.path.join(origin, text)
        return os.path.join(glob.escape(origin), text) if glob.glob(name, root_dir=origin, recursive=True) else text

    def code(text: str) -> str:
        file = re.sub(r"(?<=\.py):\w+$", "", text)
        return os.path.join(origin, text) if file.endswith(".py") and exists(file) else text

    for keys, change in ((_PATH_KEYS, path), (_SOURCE_KEYS, source), (_CODE_KEYS, code)):
        for key in keys:
            values.update(_changed(values, key.split("."), change))
    # A plugin or a reward may be a module that lay there.
    if origin not in sys.path:
        sys.path.append(origin)


def _changed(value: Any, key: Sequence[str], change: Callable[[str], str]) -> Any:
    """`value` with `change` applied to every text at or under `key`, in which * stands for any name."""
    if isinstance(value, dict):
        wanted = key[0] if key else "*"
        return {name: _changed(v, key[1:], change) if wanted in ("*", name) else v for name, v in value.items()}
    if isinstance(value, list) and not key:
        return [_changed(item, key, change) for item in value]
    return change(value) if isinstance(value, str) and not key else value
