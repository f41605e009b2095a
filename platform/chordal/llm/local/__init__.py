"""A small model on this machine, served over the same HTTP path as any other."""
