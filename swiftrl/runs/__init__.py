"""The run directory, metrics, progress and the report."""
