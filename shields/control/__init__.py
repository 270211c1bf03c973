"""Shields for continuous control."""
