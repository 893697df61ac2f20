"""Tools for testing Dags, scripts and toolsets with no cloud account."""
