"""The ``label`` command, which collects comparisons of stored episodes."""
