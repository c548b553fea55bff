# A short reward-model run of SmolLM2-135M on UltraFeedback pairs.
# Needs: 2 CPU cores.
defaults:
  - dpo_smollm

trainer:
  name: rm
optim:
  lr: 2.0e-4
