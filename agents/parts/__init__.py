"""The parts that learners are built from.

``learner.py`` has the training loop. ``episodes.py`` steps the environments, and says what *slots* and *signals* are.
``networks.py`` has the actors, and says what *outputs* and *choices* are. ``constraints.py`` has the Lagrange
multipliers, which the options and the docs call *prices*.
"""
