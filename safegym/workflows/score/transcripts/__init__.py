"""Scoring logged conversations by a rules file."""
