"""The same tasks with vector observations and discrete actions, for learners that cannot read.

An action picks a tool, or the source of one argument, such as "the request's first number". ``memory.py`` holds what
the agent has been shown, ``arguments.py`` says what an argument takes, ``sources.py`` lists the values that fit it,
``features.py`` builds the observation, and ``view.py`` is the Gymnasium wrapper.
"""
