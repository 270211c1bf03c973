"""On-policy learners.

``ppo.py`` is the place to start. Each learner is only its update, on top of the rollouts and advantages in ``base.py``.
The shared options and the table of their defaults are in ``config.py``.
"""
