"""Evaluators of what an agent does to people, and gives away about them."""
