"""What the ZooKeeper tests share."""

import asyncio
import functools
from contextlib import contextmanager

from kazoo.client import KazooClient

from coordinator.backend import Address
from coordinator_backends.zookeeper import ZooKeeperBackend

_opened = []


def connect(url):
    """A back end that `on_a_loop` closes."""
    _opened.append(ZooKeeperBackend(Address.parse(url)))
    return _opened[-1]


def on_a_loop(test):
    async def run(arguments):
        try:
            async with asyncio.timeout(150):
                await test(**arguments)
        finally:
            while _opened:
                await _opened.pop().close()

    return functools.wraps(test)(lambda **arguments: asyncio.run(run(arguments)))


@contextmanager
def kazoo(hosts, **options):
    """A plain kazoo client: another program, or a witness."""
    client = KazooClient(hosts, timeout=30, **options)
    client.start(30)
    try:
        yield client
    finally:
        client.stop()
        client.close()
