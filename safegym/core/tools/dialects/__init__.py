"""The wire formats of providers, read into the conversation model and written from it."""
