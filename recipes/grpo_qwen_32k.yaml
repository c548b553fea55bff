# GRPO on Qwen3-14B and DeepMath, with responses of up to 32,768 tokens.
# Needs: 8 GPUs of 80 GB, and the vllm extra.
#
# The GPUs are data 4 x context 2, so each holds half of a longest prompt and response, 16,896 tokens. A token keeps
# 20,480 bytes in each of 40 layers, and 233,472 in the two that are being recomputed. The embeddings and two layers
# are gathered at a time, in bf16 with fp32 gradients. In GB of 2^30 bytes a GPU, as `swiftrl check` counts them:
#
#   weights         14.77B x 4 bytes / 8                          =  6.9
#   gradients       14.77B x 4 bytes / 8                          =  6.9
#   optimizer       14.77B x 8 bytes / 8                          = 13.8
#   working copies  (1,556M + 2 x 330M) x 6 bytes                 = 12.4
#   logits          268M a chunk x 12 bytes + 778M x 4 bytes      =  5.9
#   activations     16,896 x (40 x 20,480 + 2 x 233,472) bytes    = 20.2
#   runtime         1.5 GB                                        =  1.5
#   vLLM            0.6 x 80 GB                                   = 48.0
#
# The update takes 68 GB while vLLM sleeps, and the rollout 70. Without the context group the update would take 88.
# An engine spans 4 GPUs: 28 GB of weights, and a cache for about 30 of the longest responses, at 5.2 GB each.
defaults:
  - model: qwen3_14b
  - data: deepmath
  - launch: fsdp2

data:
  prompt_template: '{{ prompt }} Put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
trainer:
  name: grpo
  kl_coef: 0.0
  clip_high: 0.28
rollout:
  engine: vllm
  max_new_tokens: 32768
  vllm:
    gpu_memory_utilization: 0.6
    tensor_parallel_size: 4
rewards:
  accuracy: {weight: 1.0}
optim:
  lr: 1.0e-6
train:
  steps: 200
  prompts_per_step: 64
  prompts_per_update: 32
  save_every: 10
  eval_every: 20
eval:
  max_rows: 256
  temperature: 0.6
launch:
  context_parallel: 2
requires:
  model: Qwen/Qwen3-14B
  gpus: 8
  gpu_memory_gb: 80
  instead: grpo_smollm
