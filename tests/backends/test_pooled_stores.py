"""PostgreSQL, MySQL and Redis share their handling of connections."""

import asyncio
import subprocess
import sys

import pytest

from coordinator import Unavailable
from tests.support.stores import LONG, Switch, Watcher, connect, join, on_a_loop, put


@pytest.fixture(params=["postgresql", "mysql", "redis"])
def server(request):
    return request.getfixturevalue(request.param)


@on_a_loop
async def test_silent_connections_are_replaced_within_the_lease(server, namespace):
    url = server.url(namespace)
    async with Switch(server.members[0].port) as switch:
        backend = connect(url.replace(server.hosts(), f"127.0.0.1:{switch.port}"))
        lease = await backend.grant(8)
        ticket = await join(backend, lease)
        watcher = Watcher(backend, "f/k")
        await watcher.woken()
        await asyncio.gather(*(backend.get(["f/k"]) for _ in range(6)))
        switch.silence()
        stuck = asyncio.create_task(backend.get(["f/k"]))
        await backend.renew(lease)
        assert await backend.queue("e") == [ticket]
        with pytest.raises(Unavailable, match="silent connection"):
            await stuck
        record = await put(connect(url), "f/k", b"v")
        await watcher.sees(lambda: backend.get(["f/k"]), [record])


@on_a_loop
async def test_a_slow_network_is_not_taken_for_a_silent_one(server, namespace):
    with server.relay() as relay:
        backend = connect(server.url(namespace, via=relay))
        lease = await backend.grant(8)
        relay.delay(0.6)
        await backend.renew(lease)


@on_a_loop
async def test_a_silent_or_dead_first_host_is_passed_over(server, namespace, sandbox):
    with server.relay() as silent:
        silent.cut()
        hosts = f"{server.hosts(silent)},127.0.0.1:{sandbox.port()},{server.hosts()}"
        backend = connect(server.url(namespace).replace(server.hosts(), hosts))
        await backend.renew(await backend.grant(LONG))


@pytest.mark.parametrize(
    ("scheme", "driver", "extra"),
    [("postgresql", "psycopg", "postgres"), ("mysql", "asyncmy", "mysql"), ("redis",) * 3],
)
def test_a_missing_driver_names_the_extra(scheme, driver, extra):
    code = f"""
import sys
sys.modules[{driver!r}] = None
import coordinator
try:
    coordinator.Coordinator("{scheme}://127.0.0.1:1")
except coordinator.ConfigError as error:
    print(error)
"""
    assert f".[{extra}]" in subprocess.check_output([sys.executable, "-c", code], text=True)
