# PAPO-G on Qwen2.5-VL-3B with LoRA and smaller batches, for one GPU.
# Needs: 1 GPU of 24 GB, and the vllm extra.
#
# Memory is grpo_qwen_vl_lora's, 8 GB before vLLM and activations: the masked pass keeps no gradient.
defaults:
  - grpo_qwen_vl_lora

trainer:
  name: papo
  perception:
    coef: 0.02
requires:
  instead: papo_smolvlm
