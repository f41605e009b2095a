"""What the index and the archive know together: capabilities, past tasks, notes and passages."""
