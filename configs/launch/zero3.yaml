# Optimizer state, gradients and weights are sharded.
strategy: zero3
