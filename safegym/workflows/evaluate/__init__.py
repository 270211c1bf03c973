"""The ``eval`` and ``cross-play`` commands."""
