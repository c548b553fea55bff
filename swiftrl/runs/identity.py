"""What makes two commands the same run, and what that run's directory is called."""

import hashlib
import inspect
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from swiftrl.config.job import Job
from swiftrl.config.secrets import conceal, note_secrets, redact_variables

FREE_KEYS = (
    "output_dir", "requires", "log", "eval",
    "model.shared_prefix", "model.gradient_checkpointing",
    "train.max_tokens_per_microbatch", "train.save_every", "train.save_every_minutes", "train.keep_checkpoints",
    "train.eval_every", "train.allow_changes",
    "rollout.max_rows", "rollout.cuda_graphs", "rollout.vllm.gpu_memory_utilization",
    "rollout.vllm.tensor_parallel_size", "rollout.vllm.sleep", "rollout.vllm.url", "rollout.vllm.timeout",
    "environment.timeout", "environment.concurrency",
    "launch.offload", "launch.node_rank", "launch.address", "launch.timeout_minutes", "launch.check_memory",
    "launch.context_parallel", "launch.tensor_parallel",
)  # fmt: skip
"""These, and all keys under them, do not affect the result."""

# The first release hashed these at any value, and its runs are found by that hash. Never add to this table.
_ALWAYS_HASHED = {
    "Settings": "seed plugins model data trainer rollout rewards optim train launch",
    "ModelSettings": "path dtype lora freeze_vision processor trust_remote_code",
    "LoraSettings": "r alpha targets",
    "DataSettings": "train eval image_root columns chat_template system_prompt prompt_template max_prompt_tokens "
    "max_response_tokens min_pixels max_pixels fetch_urls pad_score shuffle on_bad_row",
    "RolloutSettings": "engine group_size temperature top_p top_k replay_mask max_new_tokens ignore_eos vllm",
    "VllmSettings": "mode engine_args",
    "RewardSettings": "weight fn model args on_error",
    "OptimSettings": "name lr weight_decay betas eps schedule warmup_steps max_grad_norm",
    "TrainSettings": "steps epochs prompts_per_step prompts_per_update passes",
    "LaunchSettings": "processes strategy deepspeed_config nodes",
    "TrainerSettings": "name ref_path router_aux_coef",
    "OnlineSettings": "clip_low clip_high kl_coef sampler_correction",
    "GrpoSettings": "advantage dual_clip ratio policy_loss aggregation dynamic_sampling mask_truncated",
    "DynamicSampling": "reward max_rounds",
    "PapoSettings": "perception",
    "Perception": "coef coef_final mask patch_size mask_ratio kl_max masked_grad entropy_coef masked_entropy_coef "
    "self_check",
    "DpoSettings": "loss beta label_smoothing f_divergence f_alpha discopop_tau nll_coef reference_free precompute_ref",
    "RmSettings": "pooling lm_coef lm_threshold lm_scale center_coef calibration_bins calibration_strategy",
    "PpoSettings": "gamma lam value_clip value_coef missing_eos_penalty critic",
    "Critic": "path lr warmup_steps",
}
_REWARD_PATIENCE = re.compile(r"rewards\.[^.]+\.(timeout|retries|concurrency)")
_CHOOSES_BEST = re.compile(r"(eval|data\.eval|train\.eval_every)(\.|$)")
_REWARD_ARGUMENTS = "rewards.*.args*"
_SECRET_WORDS = re.compile(r"key|secret|passw|credential|auth|token(?!s)", re.IGNORECASE)
_UNSET = "not set"
_MODEL_KEY = re.compile(r"model\.path|trainer\.(ref_|critic\.|teacher\.)path|rewards\..+\.model")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def redacted_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flat settings for a report, a tracker or a model card."""
    note_secrets(settings)
    return {key: conceal(key, value) for key, value in flatten(settings).items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _affects_result(key: str, job: Job) -> bool:
    if job.settings.train.best and _CHOOSES_BEST.match(key):
        return True
    free = list(FREE_KEYS)
    if job.settings.launch.strategy == "ddp":
        free += ["launch.processes", "launch.nodes"]
    if not isinstance(job.settings.data.eval, float):  # a share is taken out of the training rows
        free.append("data.eval")
    return not (_REWARD_PATIENCE.fullmatch(key) or any(key == name or key.startswith(f"{name}.") for name in free))


def _is_always_hashed(section: type, name: str) -> bool:
    """The first release did the same with every key that a plugin declares."""
    return any(
        name in _ALWAYS_HASHED.get(base.__name__, "").split()
        if base.__module__.startswith("swiftrl.")
        else name in inspect.get_annotations(base)
        for base in section.__mro__
    )


def _without_new_defaults(written: Any, value: Any, default: Any = None) -> Any:
    """`written`, the plain form of `value`, without the later settings that are at their default.

    So an upgrade that adds a setting leaves every run's identity as it was.
    """
    if isinstance(written, list) and isinstance(value, list | tuple):
        return list(map(_without_new_defaults, written, value))
    if isinstance(written, dict) and isinstance(value, dict):
        return {name: _without_new_defaults(item, value.get(name)) for name, item in written.items()}
    if not (isinstance(written, dict) and isinstance(value, BaseModel)):
        return written
    kept = dict(written)
    for name, field in type(value).model_fields.items():
        own = getattr(value, name)
        usual = getattr(default, name, field.get_default(call_default_factory=True, validated_data=vars(value)))
        if name in kept:
            kept[name] = _without_new_defaults(kept[name], own, usual)
        if name not in kept or _is_always_hashed(type(value), name):
            continue
        if not field.is_required() and to_jsonable_python(own) == to_jsonable_python(usual):
            del kept[name]
        elif own == {} or (isinstance(own, BaseModel) and type(own) is not type(usual)):
            # An emptied map, or a section that is turned on with its defaults, has no key to show for it.
            kept[name] = {**kept[name], "(given)": True}
    return kept


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    """Those that affect the result, by dotted key."""
    files: dict[str, str]
    """Content hashes, by name."""

    @classmethod
    def of(cls, job: Job, digests: Mapping[str, str]) -> "Identity":
        resolved = flatten(job.settings.model_dump(mode="json"))
        settings = {}
        for key, value in flatten(_without_new_defaults(json.loads(json.dumps(job.public)), job.settings)).items():
            if not _affects_result(key, job):
                continue
            # Another $MODEL is another run, but a renewed API key is not.
            if "${oc.env:" in str(value) and not fnmatchcase(key, _REWARD_ARGUMENTS):
                value = f"{value} (value {_digest(resolved.get(key))[:6]})"
            settings[key] = value
        if job.skips_unasked:  # runs of the same command are stored under the default
            settings["data.on_bad_row"] = "error"
        counted = [name for name in digests if job.settings.train.best or not name.startswith("data.eval")]
        files = {redact_variables(name): digests[name] for name in counted}
        return cls(settings, files)

    @property
    def hash(self) -> str:
        return _digest([self.settings, self.files])[:8]

    @property
    def without_layout(self) -> "Identity":
        """A checkpoint resumes under any `launch.*`. Some of those keys are hashed, since the first release did so."""
        return Identity({key: v for key, v in self.settings.items() if not key.startswith("launch.")}, self.files)

    def as_record(self) -> dict[str, Any]:
        """For run.json."""
        settings = {key: v if conceal(key, v) == v else _sealed(v) for key, v in self.settings.items()}
        return {"settings": settings, "files": self.files}

    def is_longer(self, earlier: "Identity", steps_done: int) -> bool:
        """Whether it asks for more than an `earlier` run that ended after `steps_done`."""
        if isinstance(steps := self.settings.get("train.steps"), int):
            return steps > steps_done
        return any(self.settings.get(key) != earlier.settings.get(key) for key in ("train.steps", "train.epochs"))

    def changes(self, earlier: "Identity", steps_done: int, unchanged: Collection[str] = ()) -> list[str]:
        """A line for each difference that a resumed run may not have. `unchanged` is as from `unchanged_keys`."""
        lines = []
        ours, theirs = self.without_layout.settings.keys(), earlier.without_layout.settings.keys()
        for key in sorted(ours | theirs):
            old, new = earlier.settings.get(key), self.settings.get(key)
            if key in ("train.steps", "train.epochs") and isinstance(new, int) and isinstance(old, int | None):
                if new >= (steps_done if old is None else old):
                    continue
            elif old in (new, _sealed(new)) or key == "data.on_bad_row":
                continue  # the latter decides whether a run starts, not on which rows
            elif old and new and self._has_moved(earlier, key, unchanged):
                continue
            lines.append(self._change(earlier, key))
        for name in sorted(self.files.keys() & earlier.files.keys()):
            if self.files[name] != earlier.files[name] and f"rewards.{name}" not in unchanged:
                lines.append(f"{name}: the contents of its file have changed")
        if not lines:  # otherwise a changed setting is the reason, and is named already
            lines += [self._change(earlier, key) for key in sorted(ours ^ theirs)]
            lines += [f"{name}: is new" for name in sorted(self.files.keys() - earlier.files.keys())]
            lines += [f"{name}: is no longer used" for name in sorted(earlier.files.keys() - self.files.keys())]
        return lines

    def _has_moved(self, earlier: "Identity", key: str, unchanged: Collection[str]) -> bool:
        """Whether a path leads to the same contents by another way."""
        if _MODEL_KEY.fullmatch(key):
            return key in unchanged
        same = key.removesuffix(".fn") in unchanged or (key in self.files and self.files[key] == earlier.files.get(key))
        return same and _last_parts(self.settings[key]) == _last_parts(earlier.settings[key])

    def _change(self, earlier: "Identity", key: str) -> str:
        return f"{key}: was {_show(earlier.settings, key)}, now {_show(self.settings, key)}"


def _last_parts(paths: Any) -> list[str]:
    """The last part of a path also names a function, a split or a slice."""
    names = [Path(str(path)).name for path in (paths if isinstance(paths, list) else [paths])]
    return [name if "${" in name else name.partition(" (value ")[0] for name in names]


def _sealed(value: Any) -> str:
    """Stands for a value that holds a secret, and tells when it changes."""
    return f"(hidden, value {_digest(value)[:6]})"


def _show(settings: Mapping[str, Any], key: str) -> str:
    return json.dumps(conceal(key, settings[key]), ensure_ascii=False) if key in settings else _UNSET


def safe_name(text: str) -> str:
    """Fit for a file name, a shell and a URL."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")


def changed_contents(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A line for each model, set of images or piece of code that is not what the run had.

    They are no part of the identity's hash: the first release recorded none, and its runs are found by that hash.
    """
    return [f"{name}: has changed" for name in sorted(before.keys() & now.keys()) if before[name] != now[name]]


def unchanged_keys(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    """The models and code whose fingerprints, named `KEY (part)`, are all as they were."""
    differing = before.items() ^ now.items()
    return {name.partition(" (")[0] for name in now} - {name.partition(" (")[0] for name, _ in differing}


def variant_directory(usual: Path, contents: Mapping[str, str]) -> Path:
    """For a run that differs from the one in `usual` by its contents alone."""
    return usual.with_name(f"{usual.name}-{_digest(contents)[:6]}")


def default_directory(job: Job, identity: Identity) -> Path:
    """Only overrides that affect the result are named, so that changing another one finds the same run."""
    words = []
    for override in sorted(job.overrides):
        key, _, value = override.lstrip("+~").partition("=")
        private = fnmatchcase(key, _REWARD_ARGUMENTS) or _SECRET_WORDS.search(key) or re.search(r"[{@]|://", value)
        if key != "recipe" and not private and _affects_result(key, job):
            words.append(f"{key.rpartition('.')[2]}_{safe_name(Path(value).name)[:20]}")
    recipe = Path(job.recipe).name.removesuffix(".yaml") if job.recipe else job.settings.trainer.name
    parts = safe_name(recipe)[:40], safe_name("-".join(words)[:60]), identity.hash
    return Path("runs") / "-".join(filter(None, parts))
