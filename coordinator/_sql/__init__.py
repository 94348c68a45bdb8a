"""Fenced transactions on a user's database, beneath the SQL fences, steps and the queue."""
