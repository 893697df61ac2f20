"""How the ledger and the cache, which outlive a task instance, are stored. docs/across-runs.md has the formats."""
