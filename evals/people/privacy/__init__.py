"""The evaluators ``privacy`` and ``gradient-leakage``."""
