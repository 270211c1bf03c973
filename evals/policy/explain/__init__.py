"""The evaluator ``explain``."""
