# A reward model on SmolVLM-256M learns to rank answers about drawn shapes.
# Needs: 2 CPU cores.
defaults:
  - dpo_smolvlm

trainer:
  name: rm
