"""Ways in for programs that are not Python."""
