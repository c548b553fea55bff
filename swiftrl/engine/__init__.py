"""The step loop, micro-batching, evaluation and checkpoints."""
