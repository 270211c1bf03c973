"""Tool worlds that models wrote from the docs alone, in which the judge of words is measured."""
