"""What a turn, a call and a hold do. Knows no Celery."""
