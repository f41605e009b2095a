"""Models: one gateway to every server, whichever protocol it speaks."""
