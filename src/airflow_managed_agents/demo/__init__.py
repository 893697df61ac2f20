"""The demo: two agents review a table of claims under a quota, a worker is lost, and nothing is paid twice."""
