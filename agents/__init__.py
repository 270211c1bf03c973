"""Learners and scripted agents."""
