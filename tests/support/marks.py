"""Shares the cases of a sweep between `make test` and `make test-long`."""

import pytest


def long_except(cases, *quick):
    """Return the cases for `parametrize`, with all but the `quick` ones marked as long."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.long) for case in cases]
