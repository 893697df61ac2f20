"""A script, from its text to its run in the sandbox. Nothing here knows of a journal or sends a call."""
