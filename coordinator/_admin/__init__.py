"""What operators ask of a store, as coroutines on a client that stands in no election.

They retry until the store answers. `operations` checks the input, bounds them and notes who asked.
"""
