# PPO with a value head on Qwen2.5-1.5B and GSM8K word problems, all weights trained.
# Needs: 2 GPUs of 40 GB, and the deepspeed and vllm extras.
#
# 1.54B weights x (18 + 2 for the reference) bytes = 31 GB, or 15 GB on each of 2 GPUs. In the rollout vLLM
# takes 0.4 x 40 = 16 GB. A reward model of the same size adds 1.5 GB a GPU, and a separate critic 14 GB.
defaults:
  - model: qwen2_5_1_5b
  - data: gsm8k
  - launch: zero3

data:
  prompt_template: '{{ prompt }} Reason step by step, and put the final number in \boxed{}.'
  max_prompt_tokens: 1024
trainer:
  name: ppo
  kl_coef: 0.001
  critic:
    lr: 1.0e-4
    warmup_steps: 5
rollout:
  engine: vllm
  max_new_tokens: 512
  vllm:
    gpu_memory_utilization: 0.4
rewards:
  accuracy: {weight: 1.0}
train:
  epochs: 4
  prompts_per_step: 256
  prompts_per_update: 64
  eval_every: 20
requires:
  model: Qwen/Qwen2.5-1.5B-Instruct
  gpus: 2
  gpu_memory_gb: 40
  instead: ppo_smolvlm
