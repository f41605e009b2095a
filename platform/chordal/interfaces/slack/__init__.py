"""Slack, over Socket Mode. It needs the `slack` extra."""
