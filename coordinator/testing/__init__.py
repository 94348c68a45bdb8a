"""Test your own failover in milliseconds."""
