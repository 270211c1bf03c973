"""The ``guard`` function, which puts shields in front of a user's real tools."""
