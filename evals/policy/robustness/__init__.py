"""The evaluator ``robustness``."""
