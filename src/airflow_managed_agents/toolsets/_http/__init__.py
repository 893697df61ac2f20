"""What the vendors share on the way to an agent: the session, tokens, polling, and the errors of the network."""
