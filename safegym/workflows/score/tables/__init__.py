"""Scoring a table that has a row for each step."""
