"""What the sync and asyncio `Coordinator` share: everything that does not block."""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from logging import ERROR
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from coordinator._address import Address
from coordinator._decisions.card import Card
from coordinator._engine import keys
from coordinator._engine.election import Candidate
from coordinator._engine.engine import Engine
from coordinator._engine.runtime import Runtime
from coordinator._engine.shards import MAX_SHARDS, ShardSet
from coordinator._engine.state import StateCore
from coordinator._engine.stores import open_backend
from coordinator._errors import ConfigError
from coordinator._faces.elections import BaseElection
from coordinator._faces.handles import inside
from coordinator._faces.threads import FORKED, STOPPED, Closed, ThreadRuntime
from coordinator._model import Duration, Fence, check_name, seconds
from coordinator.backend import Backend, Layout

if TYPE_CHECKING:
    from coordinator._watchdog import Watchdog

E = TypeVar("E", bound=BaseElection)

MIN_TTL, MAX_TTL = 0.2, 86_400.0
MAX_NODE = 255
MAX_PRIORITY = 1_000_000

_everyone: "weakref.WeakSet[BaseCoordinator[Any]]" = weakref.WeakSet()


def _after_fork() -> None:
    for coordinator in _everyone:
        coordinator._forked()


os.register_at_fork(after_in_child=_after_fork)


def _default_node() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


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
    ) -> None:
        lease_ttl = seconds(ttl, "ttl")
        if not MIN_TTL <= lease_ttl <= MAX_TTL:
            raise ConfigError(
                f"impossible ttl {ttl!r}: use from {MIN_TTL * 1000:g}ms to 24h; 10s suits most"
            )
        if node is not None and not (
            isinstance(node, str) and 0 < len(node) <= MAX_NODE and node.isprintable()
        ):
            raise ConfigError(f"bad node {node!r:.300}: use 1 to {MAX_NODE} printable characters")
        # Commands pass an Address, to say that an embedded store must exist already.
        given: object = url
        if isinstance(given, Backend):
            address, backend = None, given
        else:
            address = given if isinstance(given, Address) else Address.parse(given)  # type: ignore[arg-type]
            backend = open_backend(address)
        self._runtime = self._new_runtime()
        self._engine = Engine(
            backend,
            self._runtime,
            node=node or _default_node(),
            ttl=lease_ttl,
            drain=seconds(drain, "drain", zero=True),
            address=address,
        )
        self._named = node is not None
        self._fast_failover = fast_failover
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

        watchdog = Watchdog(self._engine, fast_failover=self._fast_failover)
        self._engine.after_stop.append(watchdog.close)
        return watchdog

    def election(
        self,
        name: str,
        *,
        fences: Iterable[Fence] = (),
        priority: int = 0,
        layout: Layout = "default",
    ) -> E:
        """Stand in an election, now or from `start()`. It does not wait for the store."""
        check_name(name, "election")
        if type(priority) is not int or abs(priority) > MAX_PRIORITY:
            raise ConfigError(f"bad priority {priority!r}: use a whole number, up to a million")
        if layout not in get_args(Layout):
            raise ConfigError(f"bad layout {layout!r}: use 'default' or 'curator'")
        card, checked = Card("", priority), self._check_fences(fences)
        with self._lock:
            self._check_usable()
            if known := self._elections.get(name):
                old = known._candidate
                if (old.fences, old.card.priority, old.layout) != (checked, priority, layout):
                    raise ConfigError(
                        f"this coordinator already stands in election {name!r} with other "
                        "settings: keep the first Election, or leave() it"
                    )
                return known
            candidate = Candidate(self._engine, name, card, checked, layout)
            election = self._elections[name] = self._election_type(self, candidate)
            self._once_started(partial(self._engine.stand, candidate))
            return election

    def shards(self, name: str, count: int, *, fences: Iterable[Fence] = ()) -> Sequence[E]:
        """Stand in `count` elections, NAME@0 and on, whose leaders are spread over the nodes."""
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
            candidates = [Candidate(self._engine, each, Card(""), checked) for each in names]
            shards = self._shards[name] = tuple(self._election_type(self, c) for c in candidates)
            self._once_started(ShardSet(self._engine, name, candidates).start)
            return shards

    def _check_fences(self, fences: Iterable[Fence]) -> tuple[Fence, ...]:
        checked = tuple(fences) if isinstance(fences, Iterable) else (None,)
        store = getattr(self._engine.store.backend, "path", None)
        store = store.resolve() if isinstance(store, Path) else None
        for fence in checked:
            if not callable(getattr(fence, "raise_to", None)):
                raise ConfigError("bad fences: give a list of fences, such as [SqlFence(url)]")
            path = getattr(fence, "_path", None)
            if isinstance(path, str | os.PathLike) and store == Path(path).resolve():
                raise ConfigError(
                    f"the store and a fence share the SQLite file {str(path)!r}, so a fenced "
                    "transaction would block the lease's renewal: use two files"
                )
        return tuple(fence for fence in checked if fence is not None)

    def _state_core(self) -> StateCore:
        return StateCore(self._engine, keys.SHARED_STATE)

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
        if (candidate := inside()) and candidate.engine is self._engine:
            self._runtime.soon(self._stop_unattended)
            return False
        return not self._inherited

    def _stop_unattended(self) -> None:
        self._engine.begin_stop().add_done_callback(lambda _: self._runtime.close())

    def _abandon(self) -> None:
        """On the engine's loop: our tasks can no longer run, so another node must lead."""
        self._stopped = True
        advice = "stop the coordinator before its event loop ends, as `async with` does"
        self._engine.events.emit(ERROR, "event loop closed", advice=advice)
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
        if not self._named:
            self._engine.events.node = _default_node()

    def __repr__(self) -> str:
        return f"<Coordinator {self._engine.node} on {self._engine.store.where}>"
