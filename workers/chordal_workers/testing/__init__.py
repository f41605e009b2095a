"""For testing agents on the real engine: a scripted model, and a cluster of real processes."""
