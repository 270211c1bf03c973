"""Small continuous systems."""
