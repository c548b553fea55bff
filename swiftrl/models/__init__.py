"""Loading, heads and the two forwards."""
