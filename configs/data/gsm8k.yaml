train: openai/gsm8k@main:train
eval: openai/gsm8k@main:test
