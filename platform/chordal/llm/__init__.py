"""Models: one gateway to every OpenAI-compatible server, with their quirks ironed out."""
