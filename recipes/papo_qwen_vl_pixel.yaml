# PAPO on Qwen2.5-VL-3B as TRL once shipped it: pixel masks, a clamped KL, gradients through the masked pass.
# Needs: 2 GPUs of 80 GB, and the deepspeed and vllm extras.
#
# 38 GB a GPU as in papo_qwen_vl, and twice its activations, since both passes keep theirs.
defaults:
  - papo_qwen_vl

trainer:
  perception:
    mask: pixel
    kl_max: 0.2
    masked_grad: true
