"""Whole conversations through plain transformers and peft, one at a time: the oracle for given responses."""

import shutil
from contextlib import contextmanager

import peft
import torch
import transformers as hf

from tests.training import assert_close


def takes_images(folder):
    return hasattr(hf.AutoConfig.from_pretrained(folder), "vision_config")


def load(folder, adapter=None):
    kind = hf.AutoModelForImageTextToText if takes_images(folder) else hf.AutoModelForCausalLM
    model = kind.from_pretrained(folder)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def conversation(processor, row, response=None):
    """The inputs for a row's prompt and this response to it, or for the prompt alone."""
    pictured = hasattr(processor, "image_processor")

    def turn(role, text, images=()):
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        return {"role": role, "content": parts if pictured else text}

    turns = [turn("user", row["prompt"], row.get("images", ()))]
    turns += [] if response is None else [turn("assistant", response)]
    return processor.apply_chat_template(
        turns, add_generation_prompt=response is None, tokenize=True, return_dict=True, return_tensors="pt"
    )


def prompt_length(processor, row):
    return conversation(processor, row)["input_ids"].shape[1]


def token_logprobs(logits, ids):
    """Of every token but the first."""
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def response_logprobs(model, processor, row, response):
    inputs = conversation(processor, row, response)
    return token_logprobs(model(**inputs).logits, inputs["input_ids"])[prompt_length(processor, row) - 1 :]


def nudged(folder, target):
    """A copy of a model with a little noise on its weights."""
    model, generator = load(folder), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(shutil.copytree(folder, target))
    return str(target)


def random_adapter(folder, target, **options):
    """A LoRA adapter that changes the model's output."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    peft.get_peft_model(load(folder), config).save_pretrained(target)
    return str(target)


def gradients(loss, weights):
    found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def assert_gradients(steps, expected):
    """One step of SGD at rate 1 takes the gradient off the weights. Equal to 1e-5 of its largest entry, or of 1."""
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 1e-3
    found = {name: (steps.before[name] - steps.after[name]) / max(largest, 1) for name in steps.before}
    assert_close(found, {name: gradient / max(largest, 1) for name, gradient in expected.items()})


@contextmanager
def calls_of(module):
    """The keyword arguments of each call of the module meanwhile."""
    calls = []
    with module.register_forward_pre_hook(lambda _, __, keywords: calls.append(keywords), with_kwargs=True):
        yield calls
