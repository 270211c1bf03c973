"""The ``train`` and ``unlearn`` commands."""
