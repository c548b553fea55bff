"""Typed settings and their composition. Nothing here imports torch."""
