"""``causal``."""
