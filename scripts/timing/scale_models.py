"""Random models in the proportions of real ones: a quarter of the width and depth, and a sixteenth of the vocabulary.

So the layers, the output layer and the vision tower each have about a 64th of their real weights.
"""

from typing import Any

_SCALE = {"initializer_range": 0.02}
_DECODER = _SCALE | {"hidden_size": 640, "num_hidden_layers": 8, "head_dim": 256, "num_key_value_heads": 1}

# Qwen3.5-4B. A picture of 512 pixels is 256 tokens.
_QWEN3_5 = _DECODER | {
    "vocab_size": 15520,
    "tie_word_embeddings": True,
    "intermediate_size": 2304,
    "num_attention_heads": 4,
    "layer_types": 3 * ["linear_attention"] + ["full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vision": _SCALE | {"depth": 6, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4},
    "image_processor": {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
}

# Gemma 3 4B, with its 256 tokens a picture. They are pooled from 1,024 patches, not 4,096: in so narrow a tower,
# attention over all of those would take far more than its real share, and flatter the shared prefix.
_SIGLIP = {"num_hidden_layers": 7, "hidden_size": 288, "intermediate_size": 1076, "num_attention_heads": 4}
_GEMMA3 = _DECODER | {
    "vocab_size": 16384,
    "intermediate_size": 2560,
    "num_attention_heads": 2,
    "query_pre_attn_scalar": 256,
    "sliding_window": 1024,
    "layer_types": 5 * ["sliding_attention"] + ["full_attention"],
    "vision": _SCALE | _SIGLIP | {"image_size": 448, "patch_size": 14},
}

# Qwen2.5-VL-3B. One vision layer in eight attends to the whole picture, which at 896 pixels is 1,024 tokens.
_WINDOWED = {"depth": 8, "hidden_size": 320, "intermediate_size": 856, "num_heads": 4, "window_size": 112}
_QWEN2_5_VL = _SCALE | {
    "vocab_size": 8192,
    "tie_word_embeddings": True,
    "hidden_size": 512,
    "intermediate_size": 2752,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
    "vision": _SCALE | _WINDOWED | {"fullatt_block_indexes": [7]},
    "image_processor": {"size": {"shortest_edge": 56**2, "longest_edge": 3584**2}},
}

SCALE_MODELS: dict[str, dict[str, Any]] = {"qwen2_5_vl": _QWEN2_5_VL, "qwen3_5": _QWEN3_5, "gemma3": _GEMMA3}
"""The arguments of `save_random_model`, by family."""
BYTES_A_TOKEN = 4
"""Of a real tokenizer. These models' have about one."""
