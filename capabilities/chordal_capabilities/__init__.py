"""The capabilities that Chordal ships. Each is a plug-in, found by entry point."""
