"""Where Chordal is wired to Celery."""
