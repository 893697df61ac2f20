"""One reader for each agent framework, whichever cloud hosts it."""
