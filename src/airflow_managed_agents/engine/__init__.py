"""Runs scripts over tools. It knows no operator, task context or vendor."""
