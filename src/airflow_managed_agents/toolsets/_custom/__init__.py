"""Requests and replies whose shapes the agent's author picks, as on AgentCore and Foundry's Invocations."""
