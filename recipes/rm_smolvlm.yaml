# A reward model on SmolVLM-256M learns to rank answers about drawn shapes.
# Needs: 2 CPU cores.
defaults:
  - dpo_smolvlm

trainer:
  name: rm
optim:
  lr: 1.0e-3
  warmup_steps: 4
train:
  steps: 48
eval:
  max_rows: 48
