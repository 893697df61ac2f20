"""The ``managed-agents`` command."""
