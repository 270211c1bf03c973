"""``federated``: one policy from clients that share no episode."""
