"""A folder whose files become tasks."""
