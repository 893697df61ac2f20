"""The log, metrics and spans. Each reads a run's events, and emits none."""
