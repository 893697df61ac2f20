"""Finds the pieces of an answer that may be its value, and chooses one. Nothing is ever repaired."""
