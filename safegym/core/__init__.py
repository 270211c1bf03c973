"""What every part shares: protocols, environment specs, episode records, metrics and the registry."""
