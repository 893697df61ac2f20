"""What a script can call: managed agents, local agents and functions, behind one interface."""
