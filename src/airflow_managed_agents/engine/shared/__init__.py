"""The engine's use of what other tasks and runs share with it: a cache's answers, and a ledger's claims."""
