"""What operators ask of a store, as coroutines on an engine that stands in no election.

They retry until the store answers, so callers bound them with `engine.store.within`.
"""
