"""The steps that several commands take."""
