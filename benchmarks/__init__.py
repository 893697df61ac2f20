"""Measures this provider beside its peers. docs/performance.md gives the method."""
