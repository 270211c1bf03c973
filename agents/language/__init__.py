"""Language models as agents in tool environments."""
