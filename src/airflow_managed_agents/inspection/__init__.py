"""A journal as people see it, on the run page and in the commands. Nothing here does I/O."""
