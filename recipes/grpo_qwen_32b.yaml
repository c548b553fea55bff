# GRPO on Qwen3-32B and DeepMath, with 32k-token responses, on four nodes.
# Needs: 32 GPUs of 80 GB, and the vllm extra.
#
#     sbatch --nodes=4 scripts/slurm.sh recipe=grpo_qwen_32b
#
# Without Slurm, add launch.nodes=4 launch.node_rank=N launch.address=node0:29500 on each node.
#
# The GPUs are data 4 x context 2 x tensor 4, so a node runs a micro-batch together, and all 32 share the weights. Each
# holds half of a longest prompt and response, 16,896 tokens, and a quarter of the heads, the MLP and the vocabulary.
# The terms are those of grpo_qwen_32k, with a bf16 reference. In GB of 2^30 bytes a GPU:
#
#   weights         32.76B x 4 bytes / 32                         =  3.8
#   gradients       32.76B x 4 bytes / 32                         =  3.8
#   optimizer       32.76B x 8 bytes / 32                         =  7.6
#   reference       32.76B x 2 bytes / 32                         =  1.9
#   working copies  (1,556M + 2 x 488M) x 6 bytes / 4             =  3.5
#   logits          268M a chunk x 12 bytes + 778M x 4 bytes / 4  =  3.7
#   activations     16,896 x (64 x 20,480 + 2 x 117,760) bytes    = 24.3
#   runtime         1.5 GB                                        =  1.5
#   vLLM            0.6 x 80 GB                                   = 48.0
#
# The update takes 50 GB while vLLM sleeps, and the rollout 63. With neither group the update would take 100.
# An engine spans a node: 61 GB of weights, and a cache for about 38 of the longest responses, at 8.3 GB each.
defaults:
  - grpo_qwen_32k
  - model: qwen3_32b

trainer:
  kl_coef: 0.001
rollout:
  vllm:
    tensor_parallel_size: 8
train:
  prompts_per_step: 256
  prompts_per_update: 64
launch:
  tensor_parallel: 4
requires:
  model: Qwen/Qwen3-32B
  gpus: 32
