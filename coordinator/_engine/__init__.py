"""The engine: one lease, its elections, and the records that they keep."""
