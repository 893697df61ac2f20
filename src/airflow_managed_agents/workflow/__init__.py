"""``Workflow``, and the errors of a run under their public names."""
