"""Workflows that a model writes: the tool that it is given, and all that stands between its scripts and a run."""
