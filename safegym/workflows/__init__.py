"""The job of each command. Only here are environments, agents, shields and evaluators joined."""
