"""
Code that runs inside the sandbox, and is never imported. ``script/link.py`` gives a script the definitions that it
uses.

It is not rewritten as a script is, so it keeps to what Monty itself has: no ``super``, ``yield``, ``del``, ``async
with`` or method decorators, and an exception that is no built-in one is raised as ``carrier(error)``.
"""
