"""A node that an operator has cordoned holds no ticket, so it cannot lead."""

from collections.abc import Callable
from logging import ERROR, INFO, WARNING

from coordinator._errors import CoordinatorError
from coordinator._model import describe
from coordinator._runtime.background import Pacer, Stepper
from coordinator._store import keys
from coordinator._store.client import Client


async def is_cordoned(client: Client) -> bool:
    nodes = (await client.records.get(keys.CORDONS)).body.get("nodes", {})
    return client.node in nodes or client.host in nodes


class Cordon:
    def __init__(self, client: Client, pacer: Pacer, changed: Callable[[], None]) -> None:
        self.applies = False
        self.known = False
        """Nobody joins until the record has been read, or a restart would get round it."""
        self._client, self._changed = client, changed
        self._stepper = Stepper(pacer, self._read)

    @property
    def allows(self) -> bool:
        return self.known and not self.applies

    def start(self) -> None:
        self._client.store.backend.watch(keys.CORDONS, self._stepper.wake)
        self._stepper.wake()

    async def _read(self) -> None:
        client, before = self._client, (self.known, self.applies)
        try:
            applies = await is_cordoned(client)
        except CoordinatorError as error:
            # A record that nobody can read must not leave every election without a leader.
            client.events.emit(ERROR, "cannot read cordons", error=describe(error))
        else:
            if applies and not self.applies:
                advice = "it stands in no election until `coordinator uncordon`"
                client.events.emit(WARNING, "node cordoned", advice=advice)
            elif self.applies and not applies:
                client.events.emit(INFO, "node uncordoned")
            self.applies = applies
        self.known = True
        if (self.known, self.applies) != before:
            self._changed()
