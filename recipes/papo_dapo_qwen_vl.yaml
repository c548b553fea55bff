# PAPO-D on Qwen2.5-VL-3B: DAPO with the perception term and the double entropy loss.
# Needs: 2 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# Memory is dapo_qwen_vl's, 34 GB a GPU before activations: the masked pass keeps no gradient.
defaults:
  - dapo_qwen_vl

trainer:
  name: papo
  perception:
    coef: 0.01
    entropy_coef: 0.03
    masked_entropy_coef: 0.03
requires:
  instead: papo_qwen_vl_lora
