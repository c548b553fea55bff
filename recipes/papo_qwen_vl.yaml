# PAPO-G on Qwen2.5-VL-3B and ViRL39K, with the paper's settings (arXiv:2507.06448).
# Needs: 2 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# Memory is grpo_qwen_vl's, 38 GB a GPU before activations: the masked pass keeps no gradient.
defaults:
  - grpo_qwen_vl

trainer:
  name: papo
  perception:
    coef: 0.02
requires:
  instead: papo_qwen_vl_lora
