"""The one reader of users' files.

``text`` turns bytes into text, and all the others build on it: ``documents`` for JSON, ``toml`` for TOML, and ``table``
for CSV, Parquet and rows of JSON. Whatever cannot be read, or could be read in two ways, raises an ``InputError`` that
names the file and the place. ``tests/data/test_reading.py`` fails if a user's file is opened anywhere else.
"""
