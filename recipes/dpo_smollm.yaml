# A short DPO run of SmolLM2-135M on UltraFeedback pairs.
# Needs: 2 CPU cores.
defaults:
  - model: smollm2_135m

model:
  lora: {r: 16, alpha: 32}
data:
  train: trl-lib/ultrafeedback_binarized:train[:2000]
  eval: trl-lib/ultrafeedback_binarized:test[:200]
  max_prompt_tokens: 1024
  max_response_tokens: 1024
trainer:
  name: dpo
optim:
  lr: 1.0e-4
train:
  steps: 20
  prompts_per_step: 8
eval:
  max_rows: 200
