"""Proofs that no fault loses a task, leaves one stuck or repeats a side effect."""
