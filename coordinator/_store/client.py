"""One node's access to its store, with the clocks and the log that go with it."""

from coordinator._address import Address
from coordinator._runtime.background import Background
from coordinator._runtime.events import Events
from coordinator._runtime.runtime import Runtime
from coordinator._store.records import Records
from coordinator._store.rewinds import Rewinds
from coordinator._store.store import Store
from coordinator.backend import Backend


class Client:
    """It holds no lease and stands in no election, so an operator's command needs no more."""

    def __init__(
        self, backend: Backend, runtime: Runtime, node: str, ttl: float, address: Address | None
    ) -> None:
        self.runtime, self.address, self.ttl = runtime, address, ttl
        self.namespace = backend.namespace
        self.host = ""
        """Set if the node has its default name, whose process id changes with each restart."""
        self.events = Events(node)
        self.background = Background(self.events)
        self.store = Store(backend, str(address or "the store"), ttl, self.background, self.events)
        self.rewinds = Rewinds(self.events)
        self.records = Records(self.store, runtime.new_id, self.rewinds)

    @property
    def node(self) -> str:
        return self.events.node

    def passwords(self) -> set[str]:
        return self.address.passwords() if self.address else set()

    def wall_ms(self) -> int:
        return int(self.runtime.wall() * 1000)
