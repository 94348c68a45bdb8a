"""Keeps the tests that share a database from meeting each other's tokens and steps."""

from dataclasses import replace

from coordinator._election.fencing import FenceRaiser
from coordinator._model import Fence, Stamp
from coordinator._store.client import Client
from coordinator.backend import Ticket


class ClusterRaiser(FenceRaiser):
    """Fences keep tokens and steps by namespace. If another store has used ours, take a new one."""

    def __init__(self, client: Client, namespaces: dict[str, str]) -> None:
        super().__init__(client)
        self._namespaces = namespaces
        """By election, for all the nodes of a cluster. Once chosen, it never changes."""

    async def raise_all(self, fences: tuple[Fence, ...], stamp: Stamp, ticket: Ticket) -> Stamp:
        if fences and stamp.election not in self._namespaces:
            held = [await self._raise(fence, stamp) for fence in fences]
            used = any(each.origin != stamp.origin for each in held)
            chosen = f"{stamp.namespace}-{stamp.origin}" if used else stamp.namespace
            namespace = self._namespaces.setdefault(stamp.election, chosen)
            if namespace == stamp.namespace and set(held) == {stamp}:
                return stamp
        namespace = self._namespaces.get(stamp.election, stamp.namespace)
        return await super().raise_all(fences, replace(stamp, namespace=namespace), ticket)
