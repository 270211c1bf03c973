"""On-policy learners."""
