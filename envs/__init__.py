"""Environments, one sub-folder per family."""
