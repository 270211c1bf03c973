"""The small contracts that every part shares: policies, shields, episodes, options and the registry."""
