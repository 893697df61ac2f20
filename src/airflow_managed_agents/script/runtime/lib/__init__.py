"""
Stand-ins for the standard library. A script gets what a module here has in ``__all__``, and Monty's own for the rest.
"""
