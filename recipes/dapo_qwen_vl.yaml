# DAPO on Qwen2.5-VL-3B and ViRL39K: the baseline for papo_dapo_qwen_vl.
# Needs: 2 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# No KL term, so no reference: 3.75B weights x 18 bytes = 68 GB, or 34 GB on each of 2 GPUs.
defaults:
  - grpo_qwen_vl

trainer:
  kl_coef: 0.0
  clip_high: 0.28
  dynamic_sampling:
    reward: accuracy
