"""Sampling responses: the built-in sampler and vLLM."""
