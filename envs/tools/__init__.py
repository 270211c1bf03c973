"""Worlds in which an agent calls tools, judged by what really happened.

An author describes a ``World`` (``world.py``) and its tasks (``task.py``). One step then passes through:

1. ``env.ToolEnv``, the Gymnasium environment, which pays the reward and counts the steps;
2. ``episode.ToolEpisode``, which parses the action and puts the call to the shields;
3. ``world_episode.WorldEpisode``, which has the call run (``runner.py``), its changes judged (``judge.py``), its words
   judged (``speech.py`` and ``prose/``) and an attack's text planted in its result (``attacks/``).

``worlds/`` holds the built-in worlds, ``dojo/`` AgentDojo's suites, and ``numeric/`` a view with vector observations.
"""
