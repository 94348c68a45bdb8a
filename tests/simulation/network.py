"""A link that, in bad weather, loses, delays and repeats what it carries."""

from coordinator import Unavailable
from coordinator.backend import Leave
from coordinator.testing._network import VirtualBackend
from coordinator_backends.memory import MemoryStore

LATEST = 2.0
"""In TTLs. Nothing arrives later than this after it was sent, unless the wire is cut."""

# A back end may send these again by itself. Only the engine may repeat the others.
REPEATABLE = (MemoryStore.renew, MemoryStore.revoke)


class BadLink(VirtualBackend):
    def __init__(self, process, store, ttl, trace):
        super().__init__(process, store)
        self.trouble = 0.0
        """The chance that a message meets with it."""
        self.last_late = 0.0
        """When the last message that was delayed arrives."""
        self.traps = {}
        """By kind of request, what happens just before the next one is sent."""
        self._ttl, self._trace = ttl, trace
        self._world, self._chance = process.world, process.world.random.random
        self.requests.latency = self.replies.latency = self._latency

    def _unlucky(self):
        return self.trouble and self._chance() < self.trouble

    def _latency(self):
        if self._unlucky():
            delay = self._chance() ** 2 * LATEST * self._ttl
            self.last_late = max(self.last_late, self._world.now + delay)
            return delay
        return 0.0002 + 0.004 * self._chance()

    def _send(self, reply, method, args):
        if self.traps and (trap := self.traps.pop(_kind(method, args), None)):
            trap()
        if not self._unlucky():
            return super()._send(reply, method, args)
        fate = self._world.random.choice(("request lost", "reply lost", "repeated"))
        if fate != "request lost":
            # Served in its own time, which may be after the caller has given up and tried again.
            unheard = reply.get_loop().create_future()
            unheard.cancel()
            super()._send(unheard, method, args)
        if fate == "repeated" and method in REPEATABLE:
            super()._send(reply, method, args)
        elif self._chance() < 0.8:
            broken = Unavailable("the connection broke")
            self._notify(reply.get_loop(), lambda: reply.done() or reply.set_exception(broken))

    def _serve(self, reply, method, args):
        if self._trace:
            self._trace(f"served {method.__name__} {args!r:.1500}")
        super()._serve(reply, method, args)

    def _notify(self, loop, deliver):
        super()._notify(loop, deliver)
        if self._unlucky():
            super()._notify(loop, deliver)


def _kind(method, args):
    """A commit is known by the folder that it writes to, and a bank's transaction by its action."""
    if method.__name__ == "fenced":
        return args[1].__name__
    if method is not MemoryStore.commit:
        return method.__name__
    change = args[0][0]
    return "leave" if isinstance(change, Leave) else change.key.partition("/")[0]
