# DPO on Qwen2.5-1.5B and UltraFeedback pairs, all weights trained.
# Needs: 2 GPUs of 40 GB, and the deepspeed extra.
#
# A trained weight takes 18 bytes: fp32 master, fp32 gradient, two Adam moments and a bf16 copy.
# 1.54B weights x (18 + 2 for the bf16 reference) = 31 GB, or 15 GB on each of 2 GPUs, before activations.
defaults:
  - model: qwen2_5_1_5b
  - data: ultrafeedback
  - launch: zero3

data:
  max_prompt_tokens: 1024
  max_response_tokens: 2048
trainer:
  name: dpo
optim:
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 50
train:
  prompts_per_step: 64
  save_every: 100
  eval_every: 100
requires:
  model: Qwen/Qwen2.5-1.5B-Instruct
  gpus: 2
  gpu_memory_gb: 40
  instead: dpo_smollm
