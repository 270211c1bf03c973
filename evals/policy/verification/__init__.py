"""The evaluator ``verification``."""
