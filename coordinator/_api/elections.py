"""What the sync and asyncio `Election` share: everything that does not block."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import UTC, tzinfo
from functools import partial
from logging import WARNING
from typing import TYPE_CHECKING, Any, NamedTuple, Never, Protocol, TypeVar

from coordinator._api import aio_handles, sync_handles
from coordinator._api.handles import calling, inside
from coordinator._api.surroundings import around, around_async
from coordinator._election.callbacks import Callbacks
from coordinator._election.candidate import Candidate
from coordinator._election.engine import Engine
from coordinator._election.state import StateCore
from coordinator._election.term import TermState
from coordinator._errors import ConfigError, NotLeader
from coordinator._model import CatchUp, Duration, KeepOutput, check_keep_output, check_name, seconds
from coordinator._store import keys

# The scheduler loads with the first task: a plain candidate is smaller without it.
if TYPE_CHECKING:
    from coordinator._tasks.output import OutputWriter
    from coordinator._tasks.scheduler import Scheduler
    from coordinator._tasks.task import Task

F = TypeVar("F", bound=Callable[..., Any])


class _Argument(NamedTuple):
    """What a user's function is called with, in each interface."""

    name: str
    blocking: type
    awaiting: type


TERM = _Argument("term", sync_handles.Term, aio_handles.Term)
RUN = _Argument("run", sync_handles.Run, aio_handles.Run)


def _name_of(function: Callable[..., Any]) -> str:
    try:
        return check_name(getattr(function, "__name__", repr(function)), "task")
    except ConfigError:
        # Not its repr, which for a partial shows the arguments.
        what = getattr(function, "__name__", type(function).__name__)
        raise ConfigError(
            f"bad task name: none can be taken from {what!r:.200}, so give one, as in "
            "task(name='report', ...)"
        ) from None


class Owner(Protocol):
    """What an election needs of the coordinator that made it."""

    _engine: Engine
    _lock: threading.RLock
    _stopped: bool
    _keep_output: KeepOutput

    @property
    def _outputs(self) -> "OutputWriter": ...
    def _apply(self, change: Callable[[], object]) -> None: ...
    def _flag(self, option: str, value: object, **about: Any) -> bool: ...
    def _forget(self, election: "BaseElection") -> None: ...


class BaseObserver:
    def __init__(self, coordinator: Owner, name: str) -> None:
        self._coordinator, self._engine, self._name = coordinator, coordinator._engine, name
        self._client = self._engine.client

    @property
    def name(self) -> str:
        return self._name

    def _state_core(self) -> StateCore:
        return StateCore(self._client, keys.term_state(self._name))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"


class BaseElection(BaseObserver):
    def __init__(self, coordinator: Owner, candidate: Candidate) -> None:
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
        wrapped = self._adapt(callback, TERM)
        self._coordinator._apply(lambda: self._term_callbacks().on_elected(wrapped))
        return callback

    def on_deposed(self, callback: F) -> F:
        """Call this with each term once it has ended, for whatever reason."""
        wrapped = self._adapt(callback, TERM)
        self._coordinator._apply(lambda: self._term_callbacks().on_deposed(wrapped))
        return callback

    def task(
        self,
        *misplaced: Never,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo = "UTC",
        name: str | None = None,
        catch_up: CatchUp = "latest",
        overlap: bool = False,
        timeout: Duration | None = None,
        attempts: int = 3,
        retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
        jitter: Duration = 0,
        manual: bool = False,
        keep_output: KeepOutput | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function, given a `Run`, on the leader at each due time.

        Give one of `every`, `cron` and `manual`.

        Args:
            every: An interval of 10 ms or more, aligned to the Unix epoch, so that restarts shift
                nothing. `tz` does not move it, and gets a warning.
            cron: Five fields or `@daily` and its kin, read as Debian's cron does. With six, the
                first is seconds, as in `*/15 * * * * *`.
            tz: An IANA name or a `ZoneInfo`. A fixed time that daylight saving skips runs just
                after the change, and one that it repeats runs once.
            name: The task's identity in the store, by default the function's name. A lambda or a
                `partial` needs one.
            catch_up: Of the slots that came due with no leader, or during the previous run, run the
                `"latest"`, `"all"` (the newest 1,000, in order) or `"none"`. The rest are recorded
                as skipped.
            overlap: Start a slot while an earlier one still runs. Past 100 runs at once, later
                slots follow `catch_up`.
            timeout: After this the run has failed, and its `check()`, `sleep()` and fenced writes
                raise. Without `overlap`, the task waits for it to return.
            attempts: How many times a slot may start. An interrupted run is run again under the
                same key.
            retry_on: Errors that earn another attempt, after 0.2 s, doubling up to 30 s. Any other
                is a final failure.
            jitter: Start each slot up to this much later, so that tasks with one schedule do not
                start together. `scheduled_at` and `key` stay the slot's. The delay is the same on
                every leader, and at most nine tenths of the time to the next slot.
            manual: No schedule: only `coordinator trigger` starts it.
            keep_output: `"failed"` stores a failed run's traceback for `coordinator logs`, and
                `"never"` does not. The default is the coordinator's.
        """
        from coordinator._tasks.ledger import Policy
        from coordinator._tasks.schedule import Jitter, Manual, parse_schedule, zone
        from coordinator._tasks.task import Task

        if misplaced:
            raise ConfigError(
                "a task needs its schedule as a keyword: write @election.task(every='5m') or "
                "@election.task(cron='*/5 * * * *')"
            )
        spread = round(seconds(jitter, "jitter", zero=True) * 1000)
        manual = self._coordinator._flag("manual", manual, election=self._name)
        if manual and (every is not None or cron is not None or spread):
            raise ConfigError(
                "a task with manual=True starts only when it is triggered: leave out every, cron "
                "and jitter, or leave out manual, since any task can be triggered"
            )
        if not manual and every is None and cron is None:
            raise ConfigError(
                "give one schedule: every (such as '5m'), cron ('*/5 * * * *') or manual=True"
            )
        schedule = Manual() if manual else parse_schedule(every, cron, tz)
        limit = None if timeout is None else seconds(timeout, "timeout")
        errors = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
        keep = self._coordinator._keep_output if keep_output is None else keep_output
        check_keep_output(keep)

        def register(function: F) -> F:
            label = _name_of(function) if name is None else name
            about: dict[str, Any] = {"election": self._name, "task": label}
            overlaps = self._coordinator._flag("overlap", overlap, **about)
            seed = f"{self._client.namespace}/{self._name}/{label}"
            delays = Jitter(spread, seed) if spread else None
            policy = Policy(label, schedule, catch_up, overlaps, attempts, delays)
            task = Task(policy, self._adapt(function, RUN), limit, errors, keep_output=keep)
            with self._coordinator._lock:
                if self._task_names and label in self._task_names:
                    raise ConfigError(
                        f"election {self._name!r} already has a task named {label!r}: give one "
                        "of them another name="
                    )
                self._define(task)
            if every is not None and zone(tz) is not UTC:
                advice = "every= counts from 1970 in UTC: for a local time, use cron='0 0 * * *'"
                self._client.events.emit(WARNING, "tz has no effect", **about, advice=advice)
            return function

        return register

    def _define(self, task: "Task") -> None:
        """Add a task, or replace the one that has its name."""
        self._task_names = self._task_names or set()
        self._task_names.add(task.policy.name)
        self._change_scheduler(lambda scheduler: scheduler.add(task))

    def _undefine(self, name: str) -> None:
        assert self._task_names
        self._task_names.remove(name)
        self._change_scheduler(lambda scheduler: scheduler.remove(name))

    def _change_scheduler(self, change: "Callable[[Scheduler], None]") -> None:
        from coordinator._tasks.scheduler import Scheduler

        def apply() -> None:
            if self._scheduler is None:
                pacer, outputs = self._engine.task_pacer, self._coordinator._outputs
                self._scheduler = Scheduler(self._candidate, pacer, outputs)
                self._candidate.add_work(self._scheduler)
            change(self._scheduler)

        self._coordinator._apply(apply)

    def _term_callbacks(self) -> Callbacks:
        if self._callbacks is None:
            self._callbacks = Callbacks(self._candidate)
            self._candidate.add_work(self._callbacks)
        return self._callbacks

    def _adapt(self, function: Callable[..., Any], argument: _Argument) -> Callable[[Any], Any]:
        """A coroutine function gets handles to await, and any other gets handles that block."""
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ConfigError(
                f"{getattr(function, '__name__', function)!r} must be a function that takes one "
                f"argument, the {argument.name}"
            ) from None
        except ValueError:
            pass  # Some built-in functions have no signature to check.
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function.__name__!r} yields, so it would never run: use return")
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            return partial(self._call_async, function, argument)
        return partial(self._call, function, argument)

    def _call(self, function: Callable[..., Any], argument: _Argument, state: Any) -> Any:
        handle = self._handle(argument.blocking, state)
        with calling(self._candidate), around(self._candidate.fences):
            result = function(handle)
        if not inspect.isawaitable(result):
            return result
        # A lambda or a decorator stood in front of a coroutine function, which has yet to start
        # and already holds the handle. So the handle itself becomes one to await.
        handle.__class__ = argument.awaiting
        return self._finish(lambda: result)

    async def _call_async(
        self, function: Callable[..., Any], argument: _Argument, state: Any
    ) -> Any:
        return await self._finish(partial(function, self._handle(argument.awaiting, state)))

    async def _finish(self, work: Callable[[], Awaitable[Any]]) -> Any:
        fences = self._candidate.fences if self._client.runtime.keeps_threads else ()
        with calling(self._candidate):
            async with around_async(fences):
                return await work()

    def _handle(self, kind: type, state: Any) -> Any:
        if not isinstance(state, TermState):
            state.check()
        return kind(self._client, state)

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
