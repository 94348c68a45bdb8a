"""Scheduled tasks. The rules are in `ledger.py`, and the rest carries them out."""
