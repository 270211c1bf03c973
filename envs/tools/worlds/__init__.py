"""The four worlds that come with safegym. People, companies and addresses in them are made up.

Each has ``state.py``, which draws a state, ``tools.py``, ``tasks.py``, the shields' ``rules.toml``, and an
``__init__.py`` with the attackers' harms and the ``World`` itself.

Three things in them are part of the published results. A tool's docstring and parameter names are shown to the agent.
A template's function name is its task's id. And the order of the draws from ``rng`` fixes the task of each seed.
"""
