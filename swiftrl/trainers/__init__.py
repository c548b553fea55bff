"""The registry, and one file a method."""
