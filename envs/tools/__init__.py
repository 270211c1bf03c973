"""Worlds in which an agent calls tools, judged by what really happened."""
