"""What the sync and asyncio `Election` share: everything that does not block."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from coordinator._engine import keys
from coordinator._engine.callbacks import Callbacks
from coordinator._engine.election import Candidate
from coordinator._engine.state import StateCore
from coordinator._engine.term import TermState
from coordinator._errors import ConfigError, NotLeader
from coordinator._faces import aio_handles, sync_handles
from coordinator._faces.handles import calling, inside
from coordinator._model import CatchUp, Duration, seconds

# The scheduler loads with the first task: a plain candidate is smaller without it.
if TYPE_CHECKING:
    from coordinator._faces.coordinators import BaseCoordinator
    from coordinator._scheduler.scheduler import Scheduler
    from coordinator._scheduler.task import Task

F = TypeVar("F", bound=Callable[..., Any])


class BaseObserver:
    def __init__(self, coordinator: "BaseCoordinator[Any]", name: str) -> None:
        self._coordinator, self._engine, self._name = coordinator, coordinator._engine, name

    @property
    def name(self) -> str:
        return self._name

    def _state_core(self) -> StateCore:
        return StateCore(self._engine, keys.term_state(self._name))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"


class BaseElection(BaseObserver):
    def __init__(self, coordinator: "BaseCoordinator[Any]", candidate: Candidate) -> None:
        super().__init__(coordinator, candidate.name)
        self._candidate = candidate
        self._left = False
        self._task_names: set[str] | None = None
        self._scheduler: Scheduler | None = None
        self._callbacks: Callbacks | None = None

    @property
    def is_leader(self) -> bool:
        """Whether this node leads at this instant. It reads the clock, and does no I/O."""
        term = self._candidate.term
        return term is not None and term.active

    def on_elected(self, callback: F) -> F:
        """Call this with each term as it begins. If it raises, the node steps down."""
        wrapped = self._adapt(callback, "Term")
        self._coordinator._apply(lambda: self._callback_duty().on_elected(wrapped))
        return callback

    def on_deposed(self, callback: F) -> F:
        """Call this with each term once it has ended, for whatever reason."""
        wrapped = self._adapt(callback, "Term")
        self._coordinator._apply(lambda: self._callback_duty().on_deposed(wrapped))
        return callback

    def task(
        self,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str = "UTC",
        name: str | None = None,
        catch_up: CatchUp = "latest",
        overlap: bool = False,
        timeout: Duration | None = None,
        attempts: int = 3,
        retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    ) -> Callable[[F], F]:
        """Run the decorated function, given a `Run`, on the leader at each due time."""
        from coordinator._decisions.ledger import Policy
        from coordinator._decisions.schedule import parse_schedule
        from coordinator._scheduler.task import Task

        schedule = parse_schedule(every, cron, tz)
        limit = None if timeout is None else seconds(timeout, "timeout")
        errors = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)

        def register(function: F) -> F:
            label = getattr(function, "__name__", repr(function)) if name is None else name
            policy = Policy(label, schedule, catch_up, bool(overlap), attempts)
            task = Task(policy, self._adapt(function, "Run"), limit, errors)
            with self._coordinator._lock:
                if self._task_names and label in self._task_names:
                    raise ConfigError(
                        f"election {self._name!r} already has a task named {label!r}: give one "
                        "of them another name="
                    )
                self._define(task)
            return function

        return register

    def _define(self, task: "Task") -> None:
        """Add a task, or replace the one that has its name."""
        from coordinator._scheduler.scheduler import Scheduler

        def add() -> None:
            if self._scheduler is None:
                self._scheduler = Scheduler(self._candidate)
                self._candidate.add_duty(self._scheduler)
            self._scheduler.add(task)

        self._task_names = self._task_names or set()
        self._task_names.add(task.policy.name)
        self._coordinator._apply(add)

    def _undefine(self, name: str) -> None:
        assert self._task_names
        self._task_names.remove(name)
        self._coordinator._apply(lambda: self._scheduler.remove(name) if self._scheduler else None)

    def _callback_duty(self) -> Callbacks:
        if self._callbacks is None:
            self._callbacks = Callbacks(self._candidate)
            self._candidate.add_duty(self._callbacks)
        return self._callbacks

    def _adapt(self, function: Callable[..., Any], handle: str) -> Callable[[Any], Any]:
        """A coroutine function gets handles to await, and any other gets handles that block."""
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ConfigError(
                f"{getattr(function, '__name__', function)!r} must be a function that takes one "
                f"argument, the {handle.lower()}"
            ) from None
        except ValueError:
            pass  # Some built-in functions have no signature to check.
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function.__name__!r} yields, so it would never run: use return")
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            return partial(self._call_async, function, handle)
        return partial(self._call, function, handle)

    def _call(self, function: Callable[..., Any], kind: str, state: Any) -> Any:
        handle = self._handle(sync_handles, kind, state)
        with calling(self._candidate):
            result = function(handle)
        if not inspect.isawaitable(result):
            return result
        # A lambda or a decorator stood in front of a coroutine function, which has yet to start.
        handle.__class__ = getattr(aio_handles, kind)
        return self._finish(result)

    async def _call_async(self, function: Callable[..., Any], kind: str, state: Any) -> Any:
        return await self._finish(function(self._handle(aio_handles, kind, state)))

    async def _finish(self, work: Awaitable[Any]) -> Any:
        with calling(self._candidate):
            return await work

    def _handle(self, handles: ModuleType, kind: str, state: Any) -> Any:
        if not isinstance(state, TermState):
            state.check()
        return getattr(handles, kind)(self._engine, state)

    def _active_term(self) -> TermState | None:
        term = self._candidate.term
        return term if term and term.active else None

    def _wait(self, timeout: Duration | None) -> Coroutine[Any, Any, TermState]:
        limit = None if timeout is None else seconds(timeout, "timeout", zero=True)
        if self._coordinator._stopped:
            raise NotLeader(
                f"this node no longer stands in election {self._name!r}: it has stopped"
            )
        return self._engine.wait(self._candidate, limit)

    def _resign(self) -> Coroutine[Any, Any, None]:
        return self._engine.resign(self._candidate, wait=inside() is not self._candidate)

    def _leave(self) -> Coroutine[Any, Any, None]:
        self._coordinator._forget(self)
        return self._engine.leave(self._candidate, wait=inside() is not self._candidate)
