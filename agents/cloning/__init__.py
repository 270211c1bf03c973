"""Policies that copy logged episodes."""
