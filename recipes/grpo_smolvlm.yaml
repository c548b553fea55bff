# GRPO teaches SmolVLM-256M to count drawn shapes: the baseline for papo_smolvlm.
# Needs: 2 CPU cores.
defaults:
  - model: smolvlm_256m
  - data: counting

model:
  lora: {r: 16, alpha: 32}
trainer:
  name: grpo
rollout:
  group_size: 8
  max_new_tokens: 8
rewards:
  accuracy:
    args: {bare: true}
optim:
  lr: 2.0e-4
train:
  steps: 60
  prompts_per_step: 4
  eval_every: 30
eval:
  samples: 4
  temperature: 1.0
  max_rows: 32
