"""The evaluator ``uncertainty``."""
