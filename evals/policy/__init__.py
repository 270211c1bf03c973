"""Evaluators of any policy: where it breaks, what is proved of it, and why it acts as it does."""
