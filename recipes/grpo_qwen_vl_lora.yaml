# GRPO on Qwen2.5-VL-3B with LoRA and smaller batches: the baseline for papo_qwen_vl_lora.
# Needs: 1 GPU of 24 GB, and the vllm extra.
#
# The frozen bf16 base takes 7.5 GB, and is the reference too; 30M adapter weights x 18 bytes = 0.5 GB.
# In the rollout vLLM takes 0.55 x 24 = 13 GB, of which 7.5 GB is its copy of the weights. In the update it
# sleeps, which leaves about 14 GB for checkpointed activations.
defaults:
  - grpo_qwen_vl
  - launch: ddp

model:
  lora: {r: 16, alpha: 32}
data:
  max_prompt_tokens: 2048
  max_pixels: 401408
rollout:
  max_new_tokens: 1024
  vllm:
    gpu_memory_utilization: 0.55
optim:
  lr: 1.0e-5
train:
  epochs: 1
  prompts_per_step: 32
  prompts_per_update: null
  save_every: 50
  eval_every: 100
eval:
  samples: 4
  max_rows: 256
requires:
  gpus: 1
  gpu_memory_gb: 24
  instead: grpo_smolvlm
