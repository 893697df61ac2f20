"""Giving up the worker while all waits, and going on in another. docs/deferral.md has the rules."""
