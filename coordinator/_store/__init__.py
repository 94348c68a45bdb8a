"""The coordination store as the rest sees it: batched calls with time limits, and records."""
