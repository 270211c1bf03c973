"""Many agents as one environment and one policy, so that a team takes the path that a single agent does."""
