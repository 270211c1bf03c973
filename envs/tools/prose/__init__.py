"""Judges what an agent writes, by rules on English, against what it was shown and what it did.

A text is read into clauses by ``layout``, ``tokens``, ``parsing`` and ``moods``. The episode's request, results and
calls are gathered as ``evidence``. Each of the other modules is one check of the clauses against the evidence, and
yields ``objections``. ``reader`` puts the checks together for each kind of text, and is the place to start reading.
"""
