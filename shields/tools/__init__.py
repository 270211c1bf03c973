"""Shields for tool calls. They see the request, the calls, their results and the rules: nothing else."""
