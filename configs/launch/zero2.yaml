# Optimizer state and gradients are sharded.
strategy: zero2
