"""Run folders: what they hold, who may write to them, and what their results show."""
