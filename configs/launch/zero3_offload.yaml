# As zero3, with the optimizer state in host memory.
strategy: zero3
offload: optimizer
