# GRPO on Qwen2.5-VL-3B and ViRL39K: the baseline of the PAPO paper (arXiv:2507.06448).
# Needs: 2 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# A trained weight takes 18 bytes: fp32 master, fp32 gradient, two Adam moments and a bf16 copy.
# 3.75B weights x (18 + 2 for the bf16 reference) = 75 GB, or 38 GB on each of 2 GPUs. In the update vLLM
# sleeps, and the rest holds checkpointed activations. In the rollout vLLM takes 0.4 x 80 = 32 GB.
defaults:
  - model: qwen2_5_vl_3b
  - data: virl39k
  - launch: zero3

data:
  prompt_template: >-
    {{ prompt }} Work the problem out between <think> and </think>. After that, give only the final answer,
    in \boxed{}.
  max_prompt_tokens: 4096
  min_pixels: 200704
  max_pixels: 1003520
trainer:
  name: grpo
  kl_coef: 0.01
  clip_low: 0.2
  clip_high: 0.3
  dual_clip: 3.0
rollout:
  engine: vllm
  group_size: 5
  top_p: 0.99
  replay_mask: false
  max_new_tokens: 2048
  vllm:
    gpu_memory_utilization: 0.4
rewards:
  accuracy: {weight: 0.9}
  format: {weight: 0.1}
optim:
  lr: 1.0e-6
  weight_decay: 0.01
train:
  epochs: 2
  prompts_per_step: 384
  prompts_per_update: 128
  save_every: 10
  eval_every: 20
eval:
  samples: 8
  temperature: 1.0
requires:
  model: Qwen/Qwen2.5-VL-3B-Instruct
  gpus: 2
  gpu_memory_gb: 80
  instead: grpo_qwen_vl_lora
