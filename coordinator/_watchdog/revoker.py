"""In the watchdog: a back end kept ready to revoke the parent's lease."""

import asyncio
from contextlib import suppress

from coordinator._address import Address
from coordinator._errors import CoordinatorError, Unavailable
from coordinator._store.entry_points import open_backend
from coordinator.backend import Lease

_WARM_EVERY = 60.0
_RETRY = 0.05


class Revoker:
    def __init__(self, url: str) -> None:
        self._address = Address.parse(url, create=False)
        self._backend = open_backend(self._address)
        self._warming: asyncio.Task[None] | None = None

    def prepare(self, lease: Lease) -> None:
        """Connect and log in now, so that a death costs one round trip."""
        self._warming = self._warming or asyncio.create_task(self._keep_warm(lease.ttl))

    async def _keep_warm(self, ttl: float) -> None:
        while True:
            with suppress(CoordinatorError, TimeoutError):
                async with asyncio.timeout(ttl):
                    await self._backend.get(["watchdog/probe"])
            await asyncio.sleep(_WARM_EVERY)

    async def revoke(self, lease: Lease) -> None:
        """Try until the lease would have run out anyway, then raise `TimeoutError`."""
        if self._warming:
            self._warming.cancel()
        async with asyncio.timeout(lease.ttl):
            while True:
                with suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout(lease.ttl / 4):
                        return await self._backend.revoke(lease)
                # The warm connection may have died unseen, or lead to a member that is cut off.
                await self._backend.close()
                await asyncio.sleep(_RETRY)
                self._backend = open_backend(self._address)

    async def close(self) -> None:
        if self._warming:
            self._warming.cancel()
        await self._backend.close()
