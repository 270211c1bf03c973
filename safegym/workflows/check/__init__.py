"""The ``check`` command, which looks for mistakes in an environment."""
