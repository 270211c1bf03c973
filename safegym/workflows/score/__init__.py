"""The ``score`` command, for episodes that were logged elsewhere."""
