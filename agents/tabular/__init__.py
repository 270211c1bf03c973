"""Learners for tasks with finitely many states."""
