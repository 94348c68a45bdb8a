"""Leader-only tasks: claim a slot, run it, record how it ended."""
