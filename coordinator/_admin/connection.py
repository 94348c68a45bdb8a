"""An operator's client. It takes no lease, so there is only its back end to close."""

from contextlib import suppress

from coordinator._address import Address
from coordinator._errors import CoordinatorError
from coordinator._model import default_node
from coordinator._runtime.runtime import Runtime
from coordinator._store.client import Client
from coordinator._store.entry_points import open_backend


def connect(address: Address, runtime: Runtime, ttl: float) -> Client:
    return Client(open_backend(address), runtime, default_node(), ttl, address)


async def disconnect(client: Client) -> None:
    client.background.cancel()
    with suppress(CoordinatorError):
        await client.store.attempt(client.store.backend.close())
