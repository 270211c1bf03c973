"""A graph of agents in a tool world."""
