"""
A seeded simulation of durable replay: the real engine, sandbox and journal, in virtual time.

``python -m tests.simulation --seeds 10000`` runs many seeds, and ``--seed N`` tells the story of one.
"""
