# Drawn from a seed: prompts, pairs or ranked lists, whichever the trainer takes.
train: builtin:counting
eval: builtin:counting:test
