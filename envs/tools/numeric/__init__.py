"""The same tasks with vector observations and discrete actions, for learners that cannot read."""
