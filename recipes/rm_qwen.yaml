# A reward model on Qwen2.5-1.5B and UltraFeedback pairs, all weights trained.
# Needs: 2 GPUs of 40 GB, and the deepspeed extra.
#
# No reference: 1.54B weights x 18 bytes = 28 GB, or 14 GB on each of 2 GPUs, before activations.
defaults:
  - dpo_qwen

trainer:
  name: rm
  center_coef: 0.01
optim:
  lr: 5.0e-6
requires:
  instead: rm_smollm
