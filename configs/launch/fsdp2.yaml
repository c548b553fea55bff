# As zero3, without DeepSpeed.
strategy: fsdp2
