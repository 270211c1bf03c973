"""Shields: filters between an agent and its environment."""
