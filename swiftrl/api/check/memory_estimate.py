"""A device's peak memory, by part, worked out from what each strategy and each phase of a step allocates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from swiftrl.api.check.hardware import Hardware
from swiftrl.api.check.weight_counts import JobWeightCounts, WeightCounts, count_weights
from swiftrl.api.preflight import uses_vllm
from swiftrl.config.methods import teacher_of
from swiftrl.config.settings import Settings
from swiftrl.data.encode.encoder import Encoder
from swiftrl.distributed.devices import is_gpu, sizes_for
from swiftrl.engine.protocol import Needs
from swiftrl.models.forward.batching import TokenBudget
from swiftrl.models.load import nf4
from swiftrl.models.load.load_model import compute_dtype, uses_checkpointing
from swiftrl.models.memory import ModelShape
from swiftrl.rollout.sampler import rows_that_fit

# DeepSpeed's default for the weights that ZeRO-3 keeps gathered.
_ZERO3_LIVE_WEIGHTS = 10**9
# The rows' lengths decide these, or they are upper bounds.
_AVOIDABLE = ("working copies", "activations", "logits", "sampler", "images", "teacher's states")


@dataclass(frozen=True)
class RowLengths:
    """The worst that the run will meet, in tokens. A sampled response counts at rollout.max_new_tokens."""

    prompt: int
    group: int
    """A prompt, once, and all its responses."""
    padded_group: int
    """A row for each response."""
    response_share: float
    image_tokens: int
    pixel_bytes: int
    observed: int = 0
    """What one sampled response reads between its turns."""

    def with_observations(self, settings: Settings, takes_images: bool) -> "RowLengths":
        """Every turn that may be answered is, at the limit, and with images where the model takes them."""
        environment = settings.environment
        turns = min(environment.max_turns, settings.rollout.max_new_tokens) - 1 + bool(environment.factory)
        observed = environment.is_set * turns * environment.max_observation_tokens
        added = observed * settings.rollout.group_size * (settings.trainer.data_kind == "prompts")
        images = self.image_tokens + added * takes_images
        return replace(
            self,
            group=self.group + added,
            padded_group=self.padded_group + added,
            response_share=self.response_share * self.group / (self.group + added),
            image_tokens=images,
            pixel_bytes=self.pixel_bytes * images // self.image_tokens if self.image_tokens else 0,
            observed=observed,
        )


@dataclass(frozen=True)
class MemoryEstimate:
    phases: dict[str, dict[str, float]]
    """Bytes by phase of a step, then by part."""
    micro_batch: int
    """A process's tokens in the largest."""
    can_split: Callable[[int, int], bool]
    """Whether the models take a context and a tensor group of those sizes."""

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    def unavoidable(self) -> tuple[str, dict[str, float]]:
        """The phase that holds the most whatever the rows are, and those of its parts."""
        phases = {
            phase: {part: size for part, size in parts.items() if part not in _AVOIDABLE}
            for phase, parts in self.phases.items()
        }
        return max(phases.items(), key=lambda phase: sum(phase[1].values()))


class MemoryEstimator:
    """For a run's settings, and for changes to them that leave its models and its method as they are."""

    def __init__(self, needs: Needs, encoder: Encoder) -> None:
        self._needs, self._encoder = needs, encoder
        self._counted: dict[str, JobWeightCounts] = {}

    def weight_counts(self, settings: Settings) -> JobWeightCounts:
        if (key := settings.model.model_dump_json(include={"lora", "quantize", "freeze_vision"})) not in self._counted:
            self._counted[key] = count_weights(settings, self._needs, self._encoder)
        return self._counted[key]

    def estimate(self, rows: RowLengths, settings: Settings, hardware: Hardware) -> MemoryEstimate:
        job = _MemoryTerms(settings, self.weight_counts(settings), hardware)
        rows = rows.with_observations(settings, self._encoder.takes_images)
        tokens = job.micro_batch(rows, job.budget(hardware.capacity - job.loaded()))
        held = job.held() | {"images": job.images(rows)}
        phases = {"update": held | job.update(rows, tokens)}
        phases["update"]["teacher's states"] = job.teachers_states(tokens * rows.response_share)
        if settings.has_rollouts and (settings.trainer.data_kind == "prompts" or settings.data.eval):
            phases["rollout"] = held | job.rollout(rows, tokens, hardware.capacity - sum(held.values()))
        phases = {name: {part: size for part, size in parts.items() if size} for name, parts in phases.items()}
        return MemoryEstimate(phases, tokens, job.weight_counts.can_split)

    def budget(self, settings: Settings, hardware: Hardware, free: float) -> TokenBudget:
        """The one that `estimate` assumes, from the bytes that are really `free` once the models are loaded."""
        return _MemoryTerms(settings, self.weight_counts(settings), hardware).budget(free)


class _MemoryTerms:
    def __init__(self, settings: Settings, weight_counts: JobWeightCounts, hardware: Hardware) -> None:
        self.settings, self.weight_counts, self.hardware = settings, weight_counts, hardware
        self.device, self.strategy = hardware.device, settings.launch.strategy
        self.dtype = compute_dtype(settings.model, self.device)
        self.width = self.dtype.itemsize
        self.checkpointing = uses_checkpointing(settings.model, self.device)
        self.models = [model for model in (weight_counts.policy, weight_counts.critic) if model]
        self.trained = sum(model.trained for model in self.models)
        self.shards_weights = self.strategy in ("zero3", "fsdp2")
        self.tensor = settings.launch.tensor_parallel if self.strategy == "fsdp2" else 1
        self.context = settings.launch.context_parallel
        self.keeps_half = self.strategy == "ddp" and self.width == 4
        self.offload = settings.launch.offload if is_gpu(self.device) else "none"
        # The share that a device holds of the weights, of the masters and moments, and of the gradients.
        self.of_weights = 0 if self.offload == "all" else 1 / hardware.devices if self.shards_weights else 1
        self.of_state = 0 if self.offload != "none" else 1 if self.strategy == "ddp" else 1 / hardware.devices
        self.of_gradients = 1 if self.strategy in ("ddp", "zero1") else self.of_state
        self.prompts = math.ceil(settings.train.prompts_per_step / hardware.devices)

    def held(self) -> dict[str, float]:
        """What stays from step to step."""
        weight_counts = self.weight_counts
        # ddp, zero1 and fsdp2 run on the float32 masters; zero2 and zero3 on a copy in the compute dtype.
        trained = self.of_weights * (self.width if self.strategy in ("zero2", "zero3") else 4)
        weights = [model.trained * trained + self._frozen(model) for model in self.models]
        per_weight = 8 * (self.settings.optim.name == "adamw") + 4 * self.strategy.startswith("zero")
        vllm = self.settings.rollout.vllm
        return {
            "weights": weights[0],
            "critic": sum(weights[1:]),
            "reference": self._frozen(weight_counts.reference) if weight_counts.reference else 0,
            "teacher's head": self._teachers_head(),
            "reward models": sum(map(self._frozen, weight_counts.rewards)),
            "optimizer": self.trained * per_weight * self.of_state,
            "gradients": self._gradients() if self.strategy == "zero3" else 0,
            "vLLM": 0 if vllm.sleep else self._vllm(),
            "runtime": sizes_for(self.device).runtime_bytes,
        }

    def loaded(self) -> float:
        """What is held before the first update. ZeRO makes its optimizer's state at once; the others at that update."""
        held = self.held()
        return sum(held.values()) - (0 if self.strategy.startswith("zero") else held["optimizer"])

    def images(self, rows: RowLengths) -> float:
        copies = 2 if hasattr(self.settings.trainer, "perception") else 1  # the masked ones too
        copies += self.settings.rollout.staleness  # and those of the steps that wait
        return 0 if is_gpu(self.device) else copies * self.prompts * rows.pixel_bytes

    def teachers_states(self, response_tokens: float) -> float:
        """A step's are in host memory, and a micro-batch's on the device."""
        rollout, teacher = self.settings.rollout, self.weight_counts.reference or self.weight_counts.policy
        held = 0 if is_gpu(self.device) else self.prompts * rollout.group_size * rollout.max_new_tokens
        return (held + response_tokens) * teacher.text.hidden * self.width if teacher_of(self.settings.trainer) else 0

    def _teachers_head(self) -> float:
        """A copy, unless the reference holds those very rows."""
        policy, teacher = (
            self.weight_counts.policy.text,
            (self.weight_counts.reference or self.weight_counts.policy).text,
        )
        copied = teacher_of(self.settings.trainer) and (self.shards_weights or policy.vocabulary != teacher.vocabulary)
        return policy.vocabulary * teacher.hidden * self.width / self.tensor if copied else 0

    def budget(self, free: float) -> TokenBudget:
        """Where `free` bytes are left beside what is `loaded`."""
        if isinstance(given := self.settings.train.max_tokens_per_microbatch, int):
            return TokenBudget(given, given)
        to_come = sum((self.held() | self._beside_activations(math.inf)).values()) - self.loaded()
        token = self._token_bytes(1.0, self.settings.data.max_prompt_tokens)
        return TokenBudget.fitting((free - to_come) / token, self.device)

    def micro_batch(self, rows: RowLengths, budget: TokenBudget) -> int:
        """A process's tokens in the largest."""
        return math.ceil(self._replica_tokens(rows, budget.times(self.context)) / self.context)

    def _replica_tokens(self, rows: RowLengths, budget: TokenBudget) -> int:
        settings = self.settings
        perception = getattr(settings.trainer, "perception", None)
        copies = 2 if getattr(perception, "masked_grad", False) else 1
        group = copies * (rows.group if self.weight_counts.policy.shared_prefix else rows.padded_group)
        prompts = settings.train.prompts_per_update or settings.train.prompts_per_step
        groups = math.ceil(prompts * self.context * self.tensor / self.hardware.devices)
        if settings.trainer.data_kind == "prompts" and group > budget.limit:
            return max(budget.limit, copies * (rows.prompt + settings.rollout.max_new_tokens + rows.observed))
        # Rows behind a long system prompt are put together up to three times its length.
        target = max(budget.target, min(budget.limit, 3 * rows.prompt) if settings.data.system_prompt else 0)
        return max(group, min(groups * group, target))

    def update(self, rows: RowLengths, tokens: int) -> dict[str, float]:
        group = rows.group if self.weight_counts.policy.shared_prefix else rows.prompt + 1
        # A context group deals whole prompts' images to its members, so one may have more of them than it has tokens.
        image_share = min(self.context, rows.image_tokens / min(group, tokens))
        activations = tokens * self._token_bytes(image_share, rows.prompt)
        return self._beside_activations(tokens * rows.response_share) | {"activations": activations}

    def rollout(self, rows: RowLengths, tokens: int, free: float) -> dict[str, float]:
        if uses_vllm(self.settings):
            return {"vLLM": self._vllm()}
        policy, rollout = self.weight_counts.policy, self.settings.rollout
        samples = rollout.group_size if self.settings.trainer.data_kind == "prompts" else self.settings.eval.samples
        copy = policy.total * self.width if self.shards_weights else 0
        cast = self.width < 4 and self.strategy in ("ddp", "zero1")
        if policy.shared_prefix and (policy.has_adapter or cast):
            copy += policy.decoder * self.width
        length = rows.prompt / (samples if policy.shared_prefix else 1) + self.settings.longest_sample + rows.observed
        row, most = rows_that_fit(policy.text, self.dtype, length, free - copy, self.device)
        decoded = max(samples, min(self.prompts * samples, most if rollout.max_rows == "auto" else rollout.max_rows))
        prefill = min(tokens, self.prompts * rows.prompt) * policy.text.layer_bytes(self.dtype)
        return {"sampler": copy + decoded * row + prefill}

    def _beside_activations(self, response_tokens: float) -> dict[str, float]:
        """What else an update takes."""
        policy, text = self.weight_counts.policy, self.weight_counts.policy.text
        scores = self.settings.trainer.data_kind != "ranked" or getattr(self.settings.trainer, "lm_coef", 0) > 0
        logits = min(response_tokens * text.vocabulary / self.tensor, sizes_for(self.device).logits_chunk)
        # A chunk's logits, their log-softmax and the last chunk's; and the output layer's gradient before it is added.
        logits = 12 * logits + (0 if policy.has_adapter else 4 * text.vocabulary * text.hidden / self.tensor)
        # peft adds an adapter to a copy of the experts, which the backward pass needs.
        merged = policy.adapted_experts * self.width / (text.layers if self.checkpointing else 1)
        return {
            "gradients": self._gradients(),
            "working copies": self._working_copies() + merged,
            "logits": logits * scores,
        }

    def _frozen(self, model: WeightCounts) -> float:
        plain = (model.total - model.trained - model.nf4) * self.width - 2 * model.half * self.keeps_half
        return self.of_weights * (plain + model.nf4 * nf4.BYTES_PER_WEIGHT)

    def _own_shape(self, model: WeightCounts) -> ModelShape:
        split = model.tensor_split
        attention, mlp = (self.tensor if divides else 1 for divides in (split.attention, split.mlp))
        return model.text.divided(attention, mlp).exchanged(self.context)

    def _token_bytes(self, image_share: float, prompt: int) -> float:
        policy = self.weight_counts.policy
        size = sum(self._own_shape(m).activation_bytes(self.dtype, self.checkpointing, prompt) for m in self.models)
        if policy.vision is None or not policy.trains_vision:
            return size
        return size + image_share * policy.patches_per_token * policy.vision.activation_bytes(
            self.dtype, self.checkpointing
        )

    def _gradients(self) -> float:
        return 4 * self.trained * self.of_gradients

    def _working_copies(self) -> float:
        """Weights that are cast or gathered for a forward, and what gradients are reduced through."""
        total, buckets = sum(m.total for m in self.models), 8 * min(sizes_for(self.device).zero_bucket, self.trained)
        if self.strategy == "fsdp2":
            live = max(m.outside_blocks + 2 * m.block for m in self.models) / self.tensor
            return live * (self.width + 4 * self.trained / total)
        if self.strategy == "zero3":
            return min(total, _ZERO3_LIVE_WEIGHTS) * self.width + buckets
        casts = self.trained * self.width if self.width < 4 and self.strategy != "zero2" else 0
        unpacked = max(model.largest_nf4 for model in self.models) * self.width
        return casts + unpacked + (0 if self.strategy == "ddp" else buckets)

    def _vllm(self) -> float:
        options = self.settings.rollout.vllm
        colocated = uses_vllm(self.settings) and options.mode == "colocate"
        return options.gpu_memory_utilization * self.hardware.capacity if colocated else 0
