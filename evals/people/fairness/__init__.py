"""``fairness``."""
