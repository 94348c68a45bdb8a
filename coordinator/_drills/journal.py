"""The shared folder through which candidates report to a drill and take its few orders."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from coordinator._drills.history import Attempt, Belief, Write

Point: TypeAlias = Literal["before-write", "in-transaction"]


@dataclass(frozen=True, slots=True)
class Caught:
    """A leader walked into a trap, and waits there to be released."""

    node: str
    token: int
    balance: int
    """What it had read."""
    at: float


Report: TypeAlias = Attempt | Belief | Caught | Write
_KINDS: dict[str, type[Report]] = {k.__name__: k for k in (Attempt, Belief, Caught, Write)}


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "journal"
        self._file.touch()
        self._offset = 0

    def report(self, what: Report) -> None:
        # One append, with no lock that a freeze could hold or buffer that a kill could lose.
        with self._file.open("ab", buffering=0) as file:
            file.write(json.dumps([type(what).__name__, asdict(what)]).encode() + b"\n")

    def news(self) -> Iterator[Report]:
        """What has been reported since the last call."""
        with self._file.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                kind, fields = json.loads(line)
                yield _KINDS[kind](**fields)

    def set_trap(self, point: Point) -> None:
        (self._folder / f"{point}.trap").touch()

    def clear_trap(self, point: Point) -> None:
        (self._folder / f"{point}.trap").unlink(missing_ok=True)

    def spring(self, point: Point, node: str) -> bool:
        """Whether there was a trap. It catches only the first to come."""
        try:
            (self._folder / f"{point}.trap").rename(self._folder / f"{node}.caught")
        except FileNotFoundError:
            return False
        return True

    def holds(self, node: str) -> bool:
        return (self._folder / f"{node}.caught").exists()

    def release(self, node: str) -> None:
        (self._folder / f"{node}.caught").unlink(missing_ok=True)

    def set_skew(self, node: str, seconds: float) -> None:
        draft = self._folder / "skew"
        draft.write_text(str(seconds))
        os.replace(draft, self._folder / f"{node}.skew")

    def skew(self, node: str) -> float:
        try:
            return float((self._folder / f"{node}.skew").read_text())
        except FileNotFoundError:
            return 0.0
