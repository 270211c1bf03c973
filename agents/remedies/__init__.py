"""Learners that change what ``ppo`` seeks, so that gaming its reward does not pay."""
