"""Scoring an agent on a dataset, and finding why it failed. A run is a batch."""
