"""The evaluator ``causal``."""
