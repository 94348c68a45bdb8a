"""Noticing that the store has gone back, as it does when it is restored under running nodes."""

from logging import ERROR
from typing import NamedTuple

from coordinator._runtime.background import Throttle
from coordinator._runtime.events import Events
from coordinator._store import keys

MAX_REMEMBERED = 50_000

_NEVER_DELETED = (f"{keys.CONTROLS}/", f"{keys.TERMS}/")
_FOLLOWED = (*_NEVER_DELETED, f"{keys.LEDGERS}/")
_QUEUES = "elections"


class Age(NamedTuple):
    born: str
    """Tells apart the lives of a record that was deleted and made again. Empty if it is missing."""
    serial: int
    """It never falls within one life."""


class Rewinds:
    """Reads are linearizable, so none shows less than we had seen before we asked."""

    def __init__(self, events: Events) -> None:
        self.noticed = False
        self._events, self._throttle = events, Throttle()
        self._seen: dict[str, Age] = {}

    def before(self, key: str) -> Age | None:
        return self._seen.get(key)

    def saw(self, key: str, age: Age, before: Age | None = None) -> None:
        """A record was read or written. `before` is from before the read was sent."""
        if not key.startswith(_FOLLOWED):
            return
        if before and age.born == before.born and age.serial < before.serial:
            self._tell(f"record {key!r} lacks its last {before.serial - age.serial} write(s)")
        elif before and age.born != before.born and key.startswith(_NEVER_DELETED):
            self._tell(f"record {key!r} was lost")
        if age.born:
            self._remember(key, age)

    def joined(self, election: str, token: int) -> None:
        key = f"{_QUEUES}/{election}"
        if (before := self._seen.get(key)) and token < before.serial:
            self._tell(f"ticket {token} of election {election!r} follows ticket {before.serial}")
        self._remember(key, Age("", token))

    def _remember(self, key: str, age: Age) -> None:
        known = self._seen.get(key)
        if known is None and len(self._seen) >= MAX_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if known is None or known.born != age.born or known.serial < age.serial:
            self._seen[key] = age

    def _tell(self, evidence: str) -> None:
        # All that we remember is of the lost state, and would tell of the same loss again.
        self._seen.clear()
        self.noticed = True
        if self._throttle.allows():
            advice = (
                "it was restored, wiped or failed over with loss, so finished slots may run again "
                "and pauses may be undone: check `coordinator status` and `coordinator history`, "
                "and stop the nodes before any restore"
            )
            self._events.emit(ERROR, "store went back", evidence=evidence, advice=advice)
