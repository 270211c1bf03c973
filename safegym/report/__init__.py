"""The HTML report, and the words that it shares with the command line."""
