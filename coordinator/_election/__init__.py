"""Leases, tickets and terms. The rules are in `candidate.py`."""
