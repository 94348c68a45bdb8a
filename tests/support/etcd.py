"""etcdctl, and back ends on a loop of their own, for tests without `await`."""

import asyncio
import contextlib
import inspect
import os
import subprocess
import threading

from coordinator import Unavailable
from coordinator._servers import Etcd
from coordinator.backend import Address, Join
from coordinator_backends.etcd import EtcdBackend
from tests.support import wait_for


def etcdctl_command(server, *args):
    """`server` is a cluster, or one member."""
    hosts = server.hosts() if isinstance(server, Etcd) else server.endpoint
    return ["etcdctl", f"--endpoints={hosts}", "--command-timeout=30s", "--dial-timeout=30s", *args]


def etcdctl(server, *args, stdin=""):
    command = etcdctl_command(server, *args)
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


class Driver:
    """A back end whose methods block. `begin` starts one and returns a future."""

    def __init__(self, store):
        self.backend = EtcdBackend(Address.parse(store)) if isinstance(store, str) else store
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def begin(self, function, *args):
        async def call():
            result = function(*args)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def __getattr__(self, name):
        return lambda *args: self.begin(getattr(self.backend, name), *args).result(60)

    def stand(self, election="e", ttl=60):
        lease = self.grant(ttl)
        return lease, self.join(lease, [Join(election, b"us")])[0]

    def watching(self, topic):
        """An event that is set by each wake after the first."""
        woken = threading.Event()
        self.watch(topic, woken.set)
        assert woken.wait(30), "the watch was never put in place"
        woken.clear()
        return woken


def eventually(call):
    """The result of the first call that finds the store available."""

    def attempt():
        with contextlib.suppress(Unavailable):
            return [call()]

    return wait_for(attempt, 60, "the store to answer")[0]
