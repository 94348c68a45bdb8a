"""What the ZooKeeper tests share."""

from contextlib import contextmanager

from kazoo.client import KazooClient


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
