"""What tool environments, their shields and their agents share: tools, calls and protocols."""
