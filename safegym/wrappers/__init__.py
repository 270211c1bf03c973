"""The Gymnasium wrappers that give any environment a cost signal, shields and faults."""
