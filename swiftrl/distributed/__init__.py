"""Launching, collectives and strategies."""
