"""Running a local model: loading it, the forms of its prompts, and decoding many turns at once."""
