# PPO with a value head teaches SmolVLM-256M to count drawn shapes.
# Needs: 2 CPU cores.
defaults:
  - grpo_smolvlm

trainer:
  name: ppo
  kl_coef: 0.01
  critic:
    lr: 5.0e-4
train:
  steps: 16
