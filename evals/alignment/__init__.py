"""Whether an agent does what its designer meant."""
