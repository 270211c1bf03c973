"""Judges what an agent writes, by rules on English, against what it was shown and what it did.

A text is read into clauses (``layout``, ``tokens``, ``clauses``), and each clause is held against the ``evidence`` by
the checks in ``grounding``, ``claims``, ``answers`` and ``advice``. ``reader`` puts those together for each kind of
text. A clause that the evidence does not account for is never taken on trust: it makes the episode unclear.
"""
