"""Building environments and playing agents in them, and the contracts of learners and evaluators."""
