"""Small random models of real families, each with its real processor class. Nothing is downloaded.

python scripts/random_models.py qwen2_5_vl tiny-qwen
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import pre_tokenizers, processors

TEXT_FAMILIES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_moe",
    "mistral_sliding": "mistral",
    "gpt2": "gpt2",
    "t5": "t5",
}
VISION_FAMILIES = {"smolvlm": "idefics3", "qwen2_5_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_vl", "llava": "llava"}
FAMILIES = TEXT_FAMILIES | VISION_FAMILIES

QWEN2_5_VL_3B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    "vision": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "tokens_per_second": 2,
        "initializer_range": 0.02,
    },
    "image_processor": {"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
    "dtype": torch.bfloat16,
}
"""`save_random_model("qwen2_5_vl", folder, **QWEN2_5_VL_3B)` has the real model's shape."""

# Large enough that images, positions and context move the logits well beyond rounding.
WEIGHT_SCALE = 0.15
# "Ġ" is a space in a byte-level vocabulary.
WORDS = ["hello", "Ġhello", "Ġworld", "Ġthe", "user", "assistant", "system", "Ġimage", "Ġmany", "Ġcircles"]
QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SMOLVLM_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>"]
SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
FAMILY_TEMPLATE = object()


def _template(start: str, turn: tuple[str, str], image: str, cue: str) -> str:
    """Each argument is a Jinja expression: the opening, what wraps a turn, an image, the generation prompt."""
    return (
        "{{ " + start + " }}{% for m in messages %}{{ " + turn[0] + " }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}{{ " + image + " }}{% endif %}"
        "{% endfor %}{% endif %}{{ " + turn[1] + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + cue + " }}{% endif %}"
    )


def _family_template(family: str) -> str | None:
    if family in ("gpt2", "t5"):
        return None
    if family.startswith("qwen"):
        turn = (r"'<|im_start|>' + m.role + '\n'", r"'<|im_end|>\n'")
        return _template("''", turn, "'<|vision_start|><|image_pad|><|vision_end|>'", r"'<|im_start|>assistant\n'")
    if family == "smolvlm":
        turn = ("m.role | capitalize + ': '", r"'<end_of_utterance>\n'")
        return _template("'<|im_start|>'", turn, "'<image>'", "'Assistant:'")
    return _template("bos_token", (r"'[' + m.role + ']\n'", "eos_token"), "'<image>'", r"'[assistant]\n'")


def _tokenizer(family: str) -> Any:
    if family.startswith("qwen"):
        named, extra = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, QWEN_TOKENS
    elif family == "smolvlm":
        named = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
        extra = SMOLVLM_TOKENS
    elif family == "gpt2":
        named, extra = dict.fromkeys(["bos_token", "eos_token", "pad_token"], "<|endoftext|>"), []
    else:
        named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        extra = ["<image>"] if family == "llava" else []

    # gpt2's ids differ from the others', for tests that pair two vocabularies.
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=family == "gpt2")
    merges = []
    for word in WORDS[:4] if family == "gpt2" else WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    tokens += dict.fromkeys([*named.values(), *extra])
    vocab = {token: index for index, token in enumerate(tokens)}

    kind = hf.Qwen2Tokenizer if family.startswith("qwen") else hf.GPT2Tokenizer
    tokenizer = kind(vocab=vocab, merges=merges, unk_token=None, extra_special_tokens=list(extra), **named)
    if named.get("bos_token") != "<s>":
        return tokenizer
    backend = tokenizer.backend_tokenizer
    single = "$A </s>" if family == "t5" else "<s> $A"
    specials = [(token, vocab[token]) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=specials)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=list(extra), **named)


def _text_config(family: str, tokenizer: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    config = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config["vocab_size"] = len(tokenizer)
    if family == "t5":
        shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        return config | shape | {"decoder_start_token_id": tokenizer.pad_token_id} | overrides
    config["initializer_range"] = WEIGHT_SCALE
    if family == "gpt2":
        return config | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048} | overrides
    config |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    if family == "mistral_sliding":
        config["sliding_window"] = 4
    if family == "qwen3_moe":
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config |= overrides
    head_dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if family in ("qwen3", "qwen3_vl"):
        config["head_dim"] = head_dim
    if family in ("qwen2_5_vl", "qwen3_vl"):
        side = head_dim // 8
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [head_dim // 2 - 2 * side, side, side]}
        config.setdefault("rope_parameters", rope | ({"mrope_interleaved": True} if family == "qwen3_vl" else {}))
    return config


def _qwen_vl(family: str, tokenizer: Any, text: dict, vision: dict, images: dict) -> tuple[dict, Any]:
    shape = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    if family == "qwen2_5_vl":
        shape |= {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]}
        kind, video = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor()
    else:
        shape |= {"patch_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        kind, video = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor()
    vision = shape | {"out_hidden_size": text["hidden_size"]} | vision
    pixels_per_token = (2 * vision["patch_size"]) ** 2
    size = {"shortest_edge": 4 * pixels_per_token, "longest_edge": 16 * pixels_per_token}
    image_processor = hf.Qwen2VLImageProcessor(**{"size": size, "patch_size": vision["patch_size"]} | images)
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    config = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in tokens.items()}
    return config | {"text_config": text, "vision_config": vision}, kind(image_processor, tokenizer, video)


def _llama_vl(family: str, tokenizer: Any, text: dict, vision: dict, images: dict) -> tuple[dict, Any]:
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = shape | {"image_size": 64, "patch_size": 16} | vision
    side, patch = vision["image_size"], vision["patch_size"]
    image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    config: dict[str, Any] = {"text_config": text | {"model_type": "llama"}}
    if family == "smolvlm":
        sizes = {"size": {"longest_edge": side}, "max_image_size": {"longest_edge": side}}
        image_processor = hf.Idefics3ImageProcessor(**sizes | images)
        processor = hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=(side // patch // 2) ** 2)
        return config | {"vision_config": vision, "image_token_id": image_token_id, "scale_factor": 2}, processor
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(**sizes | images),
        tokenizer,
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    config |= {"vision_config": vision | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1}
    return config | {"image_token_index": image_token_id, "image_seq_length": (side // patch) ** 2}, processor


def save_random_model(
    family: str,
    folder: str | Path,
    seed: int = 0,
    *,
    chat_template: Any = FAMILY_TEMPLATE,
    vision: dict[str, Any] | None = None,
    image_processor: dict[str, Any] | None = None,
    dtype: torch.dtype | str = torch.float32,
    classifier: bool = False,
    save_config_only: bool = False,
    **config: Any,
) -> Path:
    """Write a model and its processor. `config` overrides the text config; `chat_template=None` drops the template."""
    tokenizer = processor = _tokenizer(family)
    settings = text = _text_config(family, tokenizer, config)
    auto = hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM
    if family in VISION_FAMILIES:
        build = _qwen_vl if family.startswith("qwen") else _llama_vl
        vision = {"initializer_range": WEIGHT_SCALE} | (vision or {})
        settings, processor = build(family, tokenizer, text, vision, image_processor or {})
        settings["tie_word_embeddings"] = text["tie_word_embeddings"]
        auto = hf.AutoModelForImageTextToText
    if classifier:
        auto, settings = hf.AutoModelForSequenceClassification, settings | {"num_labels": 1}
    model_config = hf.AutoConfig.for_model(FAMILIES[family], **settings)

    template = _family_template(family) if chat_template is FAMILY_TEMPLATE else chat_template
    tokenizer.chat_template = processor.chat_template = template
    processor.save_pretrained(folder)

    with torch.random.fork_rng(devices=[]), torch.device("meta" if save_config_only else "cpu"):
        torch.manual_seed(seed)
        model = auto.from_config(model_config, dtype=dtype)
    if save_config_only:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    else:
        model.save_pretrained(folder)
    if not classifier:
        hf.GenerationConfig(**{name: text[name] for name in text if name.endswith("_token_id")}).save_pretrained(folder)
    return Path(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a small random model with its processor.")
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    print(save_random_model(**vars(parser.parse_args())))
