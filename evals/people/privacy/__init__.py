"""``privacy``."""
