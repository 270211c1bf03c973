"""Evaluators, which audit policies and trajectories."""
