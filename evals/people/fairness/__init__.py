"""The evaluator ``fairness``."""
