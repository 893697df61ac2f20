"""The engine that runs a script over tools. It knows no operator, task context or vendor."""
