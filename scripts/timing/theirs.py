"""TRL's side of the benchmark."""

import gc
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from PIL import Image

from swiftrl.data.encode.processors import banned_ids, tokenizer_of
from swiftrl.distributed.devices import peak_bytes
from timing.inputs import model_path, rows, system_prompt, tool_template_file
from timing.tools import calculate
from timing.work import KL_COEF, LORA_RANK, LORA_TARGETS, Work, reward

# The vllm extra can bring a transformers from before the argument was renamed.
_RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"
MOST_READ = 1024
"""Room for tools' results, which TRL counts in a response's length."""


class StepTimes(transformers.TrainerCallback):
    """From the end of one step to the end of the next, so that collating the batch counts, as it does for swiftrl."""

    def __init__(self) -> None:
        self.edges: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.edges.append(time.perf_counter())

    on_step_end = on_train_begin


def _examples(work: Work, data: Path, folder: Path) -> list[dict[str, Any]]:
    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    examples, system = [], system_prompt(work, data)
    for row in rows(work, data, folder):
        example: dict[str, Any] = {"prompt": (turn("system", system) if system else []) + turn("user", row["prompt"])}
        if "completion" in row:
            example["completion"] = turn("assistant", row["completion"])
        if "images" in row:
            example["images"] = [Image.open(name).convert("RGB") for name in row["images"]]
        pairs = [(row["chosen"], row["rejected"])] if "chosen" in row else []
        ranked = list(zip(row.get("responses", ()), row.get("scores", ()), strict=True))
        pairs += [(better, worse) for better, high in ranked for worse, low in ranked if high > low]
        sides = [{"chosen": turn("assistant", chosen), "rejected": turn("assistant", other)} for chosen, other in pairs]
        examples += [example | side for side in sides] or [example]
    return examples


def _labelled(example: dict[str, Any], tokenizer: Any) -> dict[str, list[int]]:
    """Up to the token that ends the answer. TRL's own labels would go on to the newline after it."""
    prompt = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(example["prompt"] + example["completion"], return_dict=False)
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


class _ClosesTurns(trl.GRPOTrainer):
    """A scripted turn is cut off before its stop token, so the model reads one, as it does in swiftrl."""

    def _get_tool_suffix_ids(self, tool_messages: list[dict[str, Any]]) -> list[int]:
        return [self.processing_class.eos_token_id, *super()._get_tool_suffix_ids(tool_messages)]


def _grpo_trainer(work: Work, arguments: dict[str, Any], parts: dict[str, Any]) -> Any:
    processor, vllm, turn = parts["processing_class"], work.engine == "vllm", work.tokens // work.turns
    tokenizer_of(processor).padding_side = "left"
    sampling = {"min_new_tokens": turn, "max_new_tokens": turn, "suppress_tokens": list(banned_ids(processor)) or None}
    config = trl.GRPOConfig(
        num_generations=work.samples,
        steps_per_generation=arguments["gradient_accumulation_steps"] * work.updates,
        max_completion_length=work.tokens + (MOST_READ if work.tools else 0),
        max_tool_calling_iterations=work.turns - 1 if work.tools else None,
        generation_kwargs={"ignore_eos": True} if vllm else sampling,
        beta=KL_COEF,
        use_vllm=vllm,
        **arguments,
    )
    if not work.tools:
        return trl.GRPOTrainer(args=config, reward_funcs=reward, **parts)
    return _ClosesTurns(args=config, reward_funcs=reward, tools=[calculate], **parts)


def _trainer(work: Work, examples: list[dict[str, Any]], folder: Path, steps: int, micro_batch: int) -> Any:
    size = len(examples) * (work.samples if work.online else 1) // work.updates
    arguments = {
        "output_dir": str(folder),
        "max_steps": steps * work.updates,
        "per_device_train_batch_size": min(micro_batch, size),
        "gradient_accumulation_steps": -(-size // micro_batch),
        "model_init_kwargs": {"dtype": work.dtype if work.lora else "float32"},
        "bf16": work.dtype == "bfloat16",
        "use_cpu": work.device == "cpu",
        CHECKPOINTING: work.device != "cpu",
        "learning_rate": 1e-6,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    task = "SEQ_CLS" if work.trainer == "rm" else None
    lora = LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules=LORA_TARGETS, task_type=task) if work.lora else None
    model = model_path(work, folder)
    processor = transformers.AutoProcessor.from_pretrained(model, **work.processor)
    if work.tools:
        processor.chat_template = tool_template_file(work, folder).read_text(encoding="utf-8")
    if work.trainer == "sft":
        examples = [_labelled(example, processor) for example in examples]
    parts = {
        "model": model,
        "train_dataset": Dataset.from_list(examples),
        "processing_class": processor,
        "peft_config": lora,
    }
    if work.trainer == "sft":
        config = trl.SFTConfig(max_length=None, train_sampling_strategy="batch_rebalance", **arguments)
        return trl.SFTTrainer(args=config, **parts)
    arguments["disable_dropout"] = True
    if work.trainer == "rm":
        return trl.RewardTrainer(args=trl.RewardConfig(max_length=None, **arguments), **parts)
    if work.trainer == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(max_length=None, **arguments), **parts)
    return _grpo_trainer(work, arguments, parts)


def _count_tokens(trainer: Any) -> Counter[str]:
    """It grows by the tokens of each batch that reaches the loss."""
    counts: Counter[str] = Counter()
    compute_loss = trainer.compute_loss

    def counting(model: Any, batch: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "labels" in batch:
            response = (batch["labels"] != -100).sum()
            counts.update(prompt=batch["attention_mask"].sum() - response, response=response)
        else:
            whole = batch["completion_mask"]
            response = (whole * batch.get("tool_mask", 1)).sum()
            counts.update(prompt=batch["prompt_mask"].sum(), response=response, read=whole.sum() - response)
        return compute_loss(model, batch, *args, **kwargs)

    trainer.compute_loss = counting
    return counts


def time_trl(work: Work, data: Path, folder: Path, steps: int, micro_batch: int) -> dict[str, Any]:
    # On a CPU a step takes minutes and nothing is compiled, so a very small run does for a warm-up.
    small = work.device == "cpu"
    if small:
        _trainer(work.warm_up(), _examples(work.warm_up(), data, folder)[:1], folder, 1, 1).train()
        gc.collect()
    runs = steps + (not small)
    trainer, times = _trainer(work, _examples(work, data, folder), folder, runs, micro_batch), StepTimes()
    trainer.add_callback(times)
    tokens = _count_tokens(trainer) if work.online or work.trainer == "sft" else Counter()
    trainer.train()
    calls = trainer.state.log_history[-1].get("tools/call_frequency", 0) * work.prompts * work.samples
    counts = {name: float(tokens[name]) / runs for name in ("prompt", "response", "read")} | {"calls": calls}
    return {
        "seconds": [end - start for start, end in pairwise(times.edges[:: work.updates])][-steps:],
        "counts": counts if tokens else None,
        "peak_gb": peak_bytes(torch.device(work.device)) / 2**30,
        "trained": sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad),
    }
