"""Two ways to find the primary: ask the Sentinels, or ask the servers themselves."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from coordinator import CoordinatorError, Unavailable
from coordinator._sentinels import Primary, Sentinels
from coordinator.backend import Endpoint, Finding
from coordinator_backends._pool import Pool
from coordinator_backends._race import Race
from coordinator_backends._tls import Tls
from coordinator_backends.redis._connection import Connection

_PATIENCE = 0.25
"""How long a silent server or Sentinel holds up the others."""


class AsyncSentinelClient:
    def __init__(self, sentinels: Sentinels, tls: Tls | None) -> None:
        self._sentinels, self._tls = sentinels, tls
        self._pools = {e: Pool("the Sentinel", [e], self._connect) for e in sentinels.endpoints}

    async def primary(self) -> Primary:
        """Ask a bare majority, and the rest only if those are slow, down or divided."""
        waiting = list(self._sentinels.endpoints)
        more = self._sentinels.majority
        async with Race[Endpoint, Primary]() as race:
            while not (primary := self._sentinels.verdict({**race.answers, **race.failures})):
                for endpoint in waiting[:more]:
                    # Out of turn, and again after a silence, since renewals wait for this.
                    asking = self._pools[endpoint].renew(self._question, 16 * _PATIENCE)
                    race.start(endpoint, asking)
                del waiting[:more]
                ended = await race.wait(_PATIENCE if waiting else None)
                more = 0 if ended and race.running else len(waiting)
        return primary

    async def confirm(self, used: Primary) -> None:
        self._sentinels.confirm(used, await self.primary())

    async def inspect(self) -> list[Finding]:
        primary = await self.primary()
        return list(await asyncio.gather(*(self._examine(e, primary) for e in self._pools)))

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()

    async def _question(self, connection: Connection) -> Primary:
        return Primary.of(*[await connection.command(*q) for q in self._sentinels.questions])

    async def _examine(self, endpoint: Endpoint, primary: Primary) -> Finding:
        check, pool = f"sentinel {endpoint}", self._pools[endpoint]
        try:
            async with asyncio.timeout(2):
                named = await pool.call(self._question)
                state = await pool.call(lambda it: it.command(*self._sentinels.questions[0]))
        except (CoordinatorError, TimeoutError) as error:
            detail = str(error) or "it does not answer"
            return Finding(check, "warning", detail, "start it, or correct the URL")
        detail = f"it names {named.endpoint}"
        if named != primary:
            advice = "check that it reaches the other Sentinels"
            return Finding(check, "warning", f"{detail}, against the majority", advice)
        known = int(state[state.index(b"num-other-sentinels") + 1]) + 1
        if known > len(self._pools):
            detail += f", and knows of {known} Sentinels, while the URL names {len(self._pools)}"
            return Finding(check, "warning", detail, "name each, or a stale one may be believed")
        return Finding(check, "ok", detail)

    async def _connect(self, endpoint: Endpoint) -> Connection:
        login = await asyncio.to_thread(self._sentinels.login)
        return await Connection(endpoint, 0, *login, sentinel=True).open(self._tls)


async def only_primary(
    endpoints: Sequence[Endpoint],
    connect: Callable[[Endpoint], Awaitable[Connection]],
    greet: Callable[[str, Connection], Awaitable[int]],
) -> Connection:
    """The one listed server that takes writes. Of two, nothing here can tell which is deposed.

    `greet` fails on a replica. It counts the greetings with that id, so that a server which is
    reached by two addresses answers 1 only once.
    """
    opened: list[Connection] = []
    greeting = partial(greet, secrets.token_hex(8))

    async def attempt(endpoint: Endpoint) -> tuple[Connection, int]:
        opened.append(connection := await connect(endpoint))
        return connection, await greeting(connection)

    try:
        async with Race[Endpoint, tuple[Connection, int]]() as race:
            for endpoint in dict.fromkeys(endpoints):
                race.start(endpoint, attempt(endpoint))
            while race.running and not (race.answers or race.refusal()):
                await race.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while race.running:
                        await race.wait()
        if not (primaries := dict(race.answers.values())):
            raise race.error()
        if len(rivals := sorted(str(c.endpoint) for c, n in primaries.items() if n == 1)) > 1:
            raise Unavailable(
                f"Redis at {' and '.join(rivals)} each claim to be the primary: make all but one a "
                "replica. With Sentinel, list the Sentinels instead, and add ?sentinel=NAME"
            )
        opened.remove(chosen := next(iter(primaries)))
        return chosen
    finally:
        for spare in opened:
            await spare.close()
