"""Several runs or checkpoints on the same rows, each against the first."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swiftrl.api.evaluate.bootstrap import interval
from swiftrl.api.evaluate.run import Scores, resamples, run_evaluation, score
from swiftrl.api.evaluate.target import EvalTarget
from swiftrl.api.notes import without_notes
from swiftrl.api.setup import load_encoder, prepare_data
from swiftrl.config.idle_settings import samples_responses
from swiftrl.config.methods import DistillSettings
from swiftrl.config.secrets import redact
from swiftrl.data.dataset import Dataset
from swiftrl.data.digests import digest
from swiftrl.distributed.devices import release_cache
from swiftrl.distributed.launch.join import join
from swiftrl.messages import UserError, log
from swiftrl.runs import storage

_SAME_ROWS = "A paired difference needs the same rows in the same order."


def evaluate_targets(targets: Sequence[EvalTarget], corrupt_images: bool = True) -> dict[str, Any]:
    """Collective. One target's result, or the comparison of several, which are loaded one at a time."""
    if len(targets) == 1:
        return run_evaluation(targets[0], corrupt_images)
    world = join(targets[0].settings.launch)
    _require_same_rows(targets)
    _warn_of_other_measures(targets)
    runs = []
    first: Scores | None = None
    for target in targets:
        scores = score(target, corrupt_images)
        differences = _differences(scores, first, targets[0]) if first else {}
        if first and not differences:
            raise UserError(f"{target.name} and {targets[0].name} have no metric in common. Evaluate each alone.")
        runs.append({"name": target.name, **scores.result, "differences": differences})
        first = first or scores
        gc.collect()
        release_cache(world.device)
    file = Path(runs[0]["folder"], "comparison.json")
    result = {"runs": runs, "file": str(file)}
    world.on_main(lambda: storage.write_text(file, redact(storage.to_json(result, indent=2))))
    return result


def _differences(scores: Scores, first: Scores, target: EvalTarget) -> dict[str, dict[str, Any]]:
    """Both are resampled with the seed of the first, `target`, so that each resample holds the same prompts."""
    ours, theirs = (resamples(one.evaluations, first.sizes, target.settings) for one in (scores, first))
    return {
        key: {
            "difference": value - first.result[key],
            "interval": list(interval(ours[key] - theirs[key])) if key in ours and key in theirs else None,
        }
        for key, value in scores.result.items()
        if key.startswith("eval/") and key in first.result
    }


def _require_same_rows(targets: Sequence[EvalTarget]) -> None:
    """Collective. Before any weights are loaded."""
    first, *others = targets
    expected = _held_out(first)
    for target in others:
        sets, both = _held_out(target), f"{first.name} and {target.name}"
        if sets.keys() != expected.keys():
            ours, theirs = (", ".join(filter(None, names)) or "one without a name" for names in (expected, sets))
            raise UserError(f"{both} have different sets: {ours}; and {theirs}. {_SAME_ROWS} Add data.eval=SOURCE.")
        same_kind = first.settings.trainer.data_kind == target.settings.trainer.data_kind
        for name, rows in sets.items():
            if mismatch := _mismatch(expected[name], rows, same_kind):
                raise UserError(
                    f"{both} differ in {f'data.eval.{name}'.rstrip('.')}: {mismatch}. {_SAME_ROWS} "
                    "Give them one data.eval, eval.max_rows and data.max_prompt_tokens."
                )


def _held_out(target: EvalTarget) -> dict[str, Dataset]:
    settings = target.settings
    try:
        with without_notes():  # They come when the run is scored.
            return prepare_data(settings, load_encoder(settings), join(settings.launch), train=False).eval
    except UserError as error:
        error.args = (f"{target.name}: {error}",)
        raise


def _mismatch(first: Dataset, other: Dataset, same_kind: bool) -> str | None:
    """Methods of different kinds read a row's answer and responses differently, so only their prompts count."""
    if len(first) != len(other):
        return f"they have {len(first):,} and {len(other):,} usable rows"
    for index, same_prompt in enumerate(first.prompt_hashes == other.prompt_hashes):
        rows = [dataset.example(index, with_images=False) for dataset in (first, other)]
        golds = {digest(str(row.columns.get("answer")), row.responses, row.scores) for row in rows}
        if not same_prompt or (same_kind and len(golds) > 1):
            places = " and ".join(f"{row.source} row {row.row}" for row in rows)
            return f"{places} have different {'answers' if same_prompt else 'prompts or images'}"
    return None


def _warn_of_other_measures(targets: Sequence[EvalTarget]) -> None:
    measures = [_measure(target) for target in targets if samples_responses(target.settings)]
    first = measures[0] if measures else {}
    if keys := [key for key, value in first.items() if any(other.get(key, value) != value for other in measures)]:
        log.warning(
            f"The runs differ in {', '.join(keys)}, so a difference need not come from the models. "
            "A key=value applies to them all."
        )


def _measure(target: EvalTarget) -> dict[str, Any]:
    settings = target.settings
    rollout = settings.eval_rollout
    sampling = {f"eval.{key}": getattr(rollout, key) for key in ("temperature", "max_new_tokens", "top_p", "top_k")}
    if not rollout.temperature:
        sampling |= {"eval.top_p": 1, "eval.top_k": 0}
    rewards = {name: (r.weight, r.fn or name, r.model, r.args) for name, r in settings.rewards.items()}
    scored_by = [set(filter(entry.takes_reward, rewards)) for entry in settings.data.sets("eval")]
    measure = {"eval.samples": settings.eval.samples, **sampling, "rewards": (rewards, scored_by)}
    if isinstance(trainer := settings.trainer, DistillSettings):
        measure |= {"trainer.divergence": trainer.divergence, "trainer.teacher": trainer.teacher}
        measure["rollout.temperature"] = settings.rollout.temperature
    return measure
