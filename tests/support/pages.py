"""Finds the examples in the README and the docs."""

import re

BLOCK = re.compile(r'^```(python|bash|toml|json|csv)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
