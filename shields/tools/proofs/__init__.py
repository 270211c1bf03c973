"""The parts of a proof that a plan keeps the rules."""
