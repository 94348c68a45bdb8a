"""What the sync and asyncio `Coordinator` share: everything that does not block."""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from logging import ERROR, WARNING
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from coordinator._address import Address
from coordinator._api.elections import BaseElection
from coordinator._api.handles import inside
from coordinator._election.candidate import Candidate
from coordinator._election.engine import Engine
from coordinator._election.shards import MAX_SHARDS, ShardSet
from coordinator._election.state import StateCore
from coordinator._election.tickets import TicketInfo
from coordinator._errors import ConfigError
from coordinator._model import (
    Duration,
    Fence,
    KeepOutput,
    check_keep_output,
    check_name,
    check_node,
    check_ttl,
    default_node,
    seconds,
)
from coordinator._runtime.log_queue import log_queue
from coordinator._runtime.runtime import Runtime
from coordinator._runtime.threads import FORKED, STOPPED, Closed, ThreadRuntime
from coordinator._steps.driver import FenceWithSteps
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator._store.entry_points import open_backend
from coordinator.backend import Backend, Layout

if TYPE_CHECKING:
    from coordinator._tasks.output import OutputWriter
    from coordinator._watchdog import Watchdog

E = TypeVar("E", bound=BaseElection)

MAX_PRIORITY = 1_000_000

_everyone: "weakref.WeakSet[BaseCoordinator[Any]]" = weakref.WeakSet()


def _after_fork() -> None:
    for coordinator in _everyone:
        coordinator._forked()


os.register_at_fork(after_in_child=_after_fork)


class BaseCoordinator(Generic[E]):
    _election_type: type[E]

    def __init__(
        self,
        url: str | Backend | None = None,
        *,
        node: str | None = None,
        ttl: Duration = 10,
        drain: Duration = 30,
        fast_failover: bool = False,
        keep_output: KeepOutput = "failed",
    ) -> None:
        """It checks its arguments, and does no I/O.

        Args:
            url: The store, such as `etcd://a:2379,b:2379/prod`, or a `Backend`.
            node: A label, by default the host's name and the process id. Two coordinators with one
                label are still two candidates.
            ttl: How long the store waits for a silent node, from 200 ms to 24 h.
            drain: How long runs may take to finish when the leader steps down. Other tasks go on
                meanwhile, until those runs have ended or 2 s are left.
            fast_failover: Have a watchdog process free the lease at once if this one dies.
            keep_output: `"never"` keeps the tracebacks of failed runs out of the store.
        """
        lease_ttl = check_ttl(ttl)
        name = default_node() if node is None else check_node(node)
        given: object = url
        if isinstance(given, Backend):
            address, backend = None, given
        else:
            address = given if isinstance(given, Address) else Address.parse(given)  # type: ignore[arg-type]
            backend = open_backend(address)
        self._runtime = self._new_runtime()
        self._client = Client(backend, self._runtime, name, lease_ttl, address)
        self._engine = Engine(self._client, seconds(drain, "drain", zero=True))
        self._client.host = socket.gethostname() if node is None else ""
        self._keep_output = check_keep_output(keep_output)
        self._fast_failover = self._flag("fast_failover", fast_failover)
        self._lock = threading.RLock()
        self._elections: dict[str, E] = {}
        self._shards: dict[str, Sequence[E]] = {}
        self._at_start: list[Callable[[], object]] = []
        self._started = self._stopped = self._inherited = False
        _everyone.add(self)

    def _new_runtime(self) -> Runtime:
        return ThreadRuntime()

    @cached_property
    def _watchdog(self) -> "Watchdog":
        from coordinator._watchdog import Watchdog

        watchdog = Watchdog(self._client, self._engine.keeper, fast_failover=self._fast_failover)
        self._engine.after_stop.append(watchdog.close)
        return watchdog

    @cached_property
    def _outputs(self) -> "OutputWriter":
        from coordinator._tasks.output import OutputWriter

        outputs = OutputWriter(self._client)
        self._engine.after_stop.append(outputs.flush)
        return outputs

    def election(
        self,
        name: str,
        *,
        fences: Iterable[Fence] = (),
        priority: int = 0,
        layout: Layout = "default",
    ) -> E:
        """Stand in an election, now or from `start()`. It does not wait for the store.

        The same arguments give the same `Election`.

        Args:
            name: Nodes that give one name, in one namespace, elect one leader.
            fences: Each is raised before a term begins here.
            priority: A candidate with a higher one than the leader's asks for a handover.
            layout: `"curator"` stands beside Curator's `LeaderLatch`, on ZooKeeper.
        """
        check_name(name, "election")
        if type(priority) is not int or abs(priority) > MAX_PRIORITY:
            raise ConfigError(f"bad priority {priority!r}: use a whole number, up to a million")
        if layout not in get_args(Layout):
            raise ConfigError(f"bad layout {layout!r}: use 'default' or 'curator'")
        info, checked = TicketInfo("", priority), self._check_fences(fences)
        with self._lock:
            self._check_usable()
            if known := self._elections.get(name):
                old = known._candidate
                if (old.fences, old.info.priority, old.layout) != (checked, priority, layout):
                    raise ConfigError(
                        f"this coordinator already stands in election {name!r} with other "
                        "settings: keep the first Election, or leave() it"
                    )
                return known
            candidate = Candidate(self._engine.shared, name, info, checked, layout)
            election = self._elections[name] = self._election_type(self, candidate)
            self._once_started(partial(self._engine.stand, candidate))
            return election

    def shards(self, name: str, count: int, *, fences: Iterable[Fence] = ()) -> Sequence[E]:
        """Stand in `count` elections, NAME@0 and on, whose leaders are spread over the nodes.

        `count` is 4,096 at most, and must be the same on every node.
        """
        check_name(name, "shards")
        if type(count) is not int or not 1 <= count <= MAX_SHARDS:
            raise ConfigError(f"bad shard count {count!r}: use a whole number, 1 to {MAX_SHARDS}")
        checked = self._check_fences(fences)
        with self._lock:
            self._check_usable()
            if (known := self._shards.get(name)) and not all(shard._left for shard in known):
                if (len(known), known[0]._candidate.fences) != (count, checked):
                    raise ConfigError(
                        f"this coordinator already has shards {name!r}, with count {len(known)}: "
                        "use the same count and fences"
                    )
                return known
            names = (f"{name}@{index}" for index in range(count))
            candidates = [
                Candidate(self._engine.shared, each, TicketInfo(""), checked) for each in names
            ]
            shards = self._shards[name] = tuple(self._election_type(self, c) for c in candidates)
            self._once_started(ShardSet(self._engine.shared, name, candidates).start)
            return shards

    def _check_fences(self, fences: Iterable[Fence]) -> tuple[Fence, ...]:
        checked = tuple(fences) if isinstance(fences, Iterable) else (None,)
        for fence in checked:
            if not callable(getattr(fence, "raise_to", None)):
                raise ConfigError("bad fences: give a list of fences, such as [SqlFence(url)]")
            path = fence._path if isinstance(fence, FenceWithSteps) else None
            if path and path == self._client.store.backend._sqlite_file:
                raise ConfigError(
                    f"the store and a fence share the SQLite file {str(path)!r}, so a fenced "
                    "transaction would block the lease's renewal: use two files"
                )
        return tuple(fence for fence in checked if fence is not None)

    def _flag(self, option: str, value: object, **about: Any) -> bool:
        """Any text but the empty one is true, even the "false" of an environment variable."""
        if isinstance(value, str | bytes):
            advice = f"{option}={value!r:.40} is taken as {bool(value)}: give True or False"
            self._client.events.emit(WARNING, "text given for a flag", **about, advice=advice)
        return bool(value)

    def _state_core(self) -> StateCore:
        return StateCore(self._client, keys.SHARED_STATE)

    def _check_usable(self) -> None:
        if self._inherited:
            raise Closed(FORKED)
        if self._stopped:
            raise Closed(STOPPED)

    def _apply(self, change: Callable[[], object]) -> None:
        """Change the engine's objects, which belong to its loop once it has started."""
        with self._lock:
            if self._started:
                self._runtime.soon(change)
            else:
                change()

    def _once_started(self, action: Callable[[], object]) -> None:
        if self._started:
            self._runtime.soon(action)
        else:
            self._at_start.append(action)

    def _forget(self, election: BaseElection) -> None:
        with self._lock:
            election._left = True
            if self._elections.get(election.name) is election:
                del self._elections[election.name]

    def _start(self) -> None:
        with self._lock:
            self._check_usable()
            if self._started:
                return
            if self._fast_failover:
                self._engine.keeper.before_first.append(self._watchdog.start)
            self._started = True
            actions, self._at_start = self._at_start, []
            self._runtime.soon(lambda: [action() for action in actions])

    def _must_wait_to_stop(self) -> bool:
        """Mark this coordinator stopped, and say whether the caller should wait for the engine."""
        with self._lock:
            self._stopped = True
        if (candidate := inside()) and candidate.shared is self._engine.shared:
            self._runtime.soon(self._stop_unattended)
            return False
        return not self._inherited

    async def _stop(self) -> None:
        await self._engine.stop()
        await log_queue.flush()

    def _stop_unattended(self) -> None:
        self._engine.begin_stop().add_done_callback(lambda _: self._runtime.close())

    def _abandon(self) -> None:
        """On the engine's loop: our tasks can no longer run, so another node must lead."""
        self._stopped = True
        advice = "stop the coordinator before its event loop ends, as `async with` does"
        self._client.events.emit(ERROR, "event loop closed", advice=advice)
        self._stop_unattended()
        self._engine.interrupt()

    def _on_signal(self, *_: object) -> None:
        self._runtime.soon(self._engine.interrupt)

    def _forked(self) -> None:
        """A forked child neither leads nor releases through a handle that it inherited."""
        self._lock = threading.RLock()
        self._inherited = self._started
        if isinstance(self._runtime, ThreadRuntime):
            self._inherited |= self._runtime.forked()
        if hold := self._engine.keeper.hold:
            hold.lapsed = True
        if self._client.host:
            self._client.events.node = default_node()

    def __repr__(self) -> str:
        return f"<Coordinator {self._client.node} on {self._client.store.where}>"
