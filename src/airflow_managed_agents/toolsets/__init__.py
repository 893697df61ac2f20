"""The contract for a managed agent, and one module per vendor."""
