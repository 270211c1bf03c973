"""Tasks in which each step is a decision about a person."""
