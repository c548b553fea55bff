# One process, however many GPUs are visible.
processes: 1
strategy: ddp
