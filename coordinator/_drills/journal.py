"""The shared folder through which candidates report to a drill and take its instructions."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from coordinator._drills.observations import Attempt, Belief, ObservedWrite

Point: TypeAlias = Literal["before-write", "in-transaction"]


@dataclass(frozen=True, slots=True)
class AtBreakpoint:
    """A leader has reached a breakpoint, and waits there to be released."""

    node: str
    token: int
    balance: int
    """What it had read."""
    at: float


@dataclass(frozen=True, slots=True)
class Attached:
    """A copy of the user's service has begun a term, with `attach` loaded."""

    ttl: float


Report: TypeAlias = Attached | Attempt | Belief | AtBreakpoint | ObservedWrite
_KINDS = {kind.__name__: kind for kind in get_args(Report)}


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

    def set_breakpoint(self, point: Point) -> None:
        (self._folder / f"{point}.breakpoint").touch()

    def clear_breakpoint(self, point: Point) -> None:
        (self._folder / f"{point}.breakpoint").unlink(missing_ok=True)

    def hit_breakpoint(self, point: Point, node: str) -> bool:
        """Whether there was a breakpoint. It stops only the first to come."""
        try:
            (self._folder / f"{point}.breakpoint").rename(self._folder / f"{node}.waiting")
        except FileNotFoundError:
            return False
        return True

    def holds(self, node: str) -> bool:
        return (self._folder / f"{node}.waiting").exists()

    def release(self, node: str) -> None:
        (self._folder / f"{node}.waiting").unlink(missing_ok=True)

    def set_skew(self, node: str, seconds: float) -> None:
        draft = self._folder / "skew"
        draft.write_text(str(seconds))
        draft.replace(self._folder / f"{node}.skew")

    def skew(self, node: str) -> float:
        try:
            return float((self._folder / f"{node}.skew").read_text())
        except FileNotFoundError:
            return 0.0
