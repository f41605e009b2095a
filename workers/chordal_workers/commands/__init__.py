"""The commands that run workers, and so need more than the client."""
