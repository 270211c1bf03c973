"""Evaluators of whole teams."""
