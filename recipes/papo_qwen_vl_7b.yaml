# PAPO-G on Qwen2.5-VL-7B, with the paper's double entropy loss.
# Needs: 4 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# 8.29B weights x (18 + 2 for the reference) bytes = 166 GB, or 41 GB on each of 4 GPUs.
# In the rollout vLLM takes 0.4 x 80 = 32 GB, of which 17 GB is its copy of the weights.
defaults:
  - papo_qwen_vl
  - model: qwen2_5_vl_7b

trainer:
  perception:
    entropy_coef: 0.05
    masked_entropy_coef: 0.05
requires:
  model: Qwen/Qwen2.5-VL-7B-Instruct
  gpus: 4
