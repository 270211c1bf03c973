"""Whole jobs (train, evaluate, check, demo) and the run folders that they write."""
