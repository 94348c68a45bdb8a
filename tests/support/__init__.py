"""Helpers that tests share."""

import time


def wait_for(probe, timeout=30, what=None):
    """The first true value of `probe()`. The test fails if none comes in time."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or probe}; last saw {value!r}")
        time.sleep(0.02)
    return value
