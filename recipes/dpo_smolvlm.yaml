# DPO teaches SmolVLM-256M to prefer the right count of drawn shapes to a wrong one.
# Needs: 2 CPU cores.
defaults:
  - model: smolvlm_256m
  - data: counting

model:
  lora: {r: 16, alpha: 32}
trainer:
  name: dpo
optim:
  lr: 2.0e-4
train:
  steps: 60
  prompts_per_step: 8
  eval_every: 30
eval:
  max_rows: 64
