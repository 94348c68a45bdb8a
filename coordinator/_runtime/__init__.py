"""Clocks, threads, the log and background work: all that a node takes from its process."""
