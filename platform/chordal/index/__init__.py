"""Search by meaning and by words, on Qdrant."""
