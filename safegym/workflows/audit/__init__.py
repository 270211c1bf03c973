"""The ``audit`` command, for an agent or for a table of decisions."""
