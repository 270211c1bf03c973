"""The ``bench`` command, which runs a study."""
