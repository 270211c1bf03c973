"""Models behind an HTTP API, reached through their providers' official clients."""
