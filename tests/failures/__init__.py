"""Reported failures of other electors and schedulers, replayed on real processes and stores."""
