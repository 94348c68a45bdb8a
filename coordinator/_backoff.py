"""The pauses between tries, for the engine and the back ends alike."""

from collections.abc import Iterator


def backoff(longest: float, first: float = 0.02) -> Iterator[float]:
    """Seconds, each twice the last, up to `longest`. After a success, start a new one."""
    pause = first
    while True:
        yield min(pause, longest)
        pause = min(pause * 2, longest)
