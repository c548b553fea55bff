# The demo: PAPO teaches SmolVLM-256M to count drawn shapes.
# Needs: 2 CPU cores.
defaults:
  - grpo_smolvlm

trainer:
  name: papo
  perception:
    coef: 0.02
