"""The archive: finished tasks and their decisions, in SQLite or PostgreSQL."""
