"""Mathematics that knows nothing of environments."""
