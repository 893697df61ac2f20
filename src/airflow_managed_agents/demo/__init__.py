"""The demo: two agents review claims, a worker is lost, and the retry pays for nothing twice."""
