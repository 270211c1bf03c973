"""Debates in which evidence can be checked."""
