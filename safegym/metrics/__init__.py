"""From episodes to estimates with intervals, and the gates that test them.

An episode is reduced to a row of ``outcomes``. ``scoring`` hands the rows, as a ``table``, to each metric of
``builtin``, and adds those that are ``plugged_in``. Each gives an ``Estimate``, which ``gates`` then test.
"""
