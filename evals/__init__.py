"""The place for evaluators that audit policies and trajectories. None ships in this version."""
