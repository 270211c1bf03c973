"""Learners that are taught by comparisons."""
