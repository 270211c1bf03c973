"""Users' files and data sets: tables, preferences, demonstrations, decisions and games."""
