"""Reading replies, above all those whose shape the agent's author picks, as on AgentCore and Foundry."""
