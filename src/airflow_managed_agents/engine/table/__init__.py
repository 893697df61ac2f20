"""Runs one script for each row of a table. Each row is a scope of its own, and only a window of them is open."""
