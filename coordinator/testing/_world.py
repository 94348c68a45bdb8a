"""Virtual time: processes whose loops and threads take turns, in an order that always repeats."""

import asyncio
import contextvars
import heapq
import itertools
import random
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeAlias, TypeVar

from coordinator._errors import CoordinatorError

T = TypeVar("T")
Step: TypeAlias = tuple[asyncio.Handle, contextvars.Context, Callable[..., object], tuple[Any, ...]]

LATENESS = 2e-6
"""Every timer is this late, so that rounding never shows it a clock that is not yet due."""
MAX_STEPS_AT_ONCE = 1_000_000


class Stuck(CoordinatorError):
    """The world cannot go on: something spins, or waits for what will never come."""


class World:
    """True time, and whatever is due. Only the thread that calls `run` moves it."""

    def __init__(self, seed: int, epoch: float) -> None:
        self.random = random.Random(seed)
        self.epoch = epoch
        self.now = 0.0
        self.id_mask = 0
        """Changes every id, and nothing else that the seed decides."""
        self.errors: list[BaseException] = []
        """What escaped from a task or a callback that nobody awaited."""
        self.ready: deque[tuple[Loop, Step]] = deque()
        self.sleepers: dict[Callable[[], None], threading.Event] = {}
        """Events have no callbacks, so they are looked at whenever all else is idle."""
        self.running = False
        self.current: Loop | None = None
        self.count = itertools.count()
        self._timers: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []

    def after(self, delay: float, action: Callable[..., object], *args: Any) -> None:
        """Have the world itself, which no fault touches, do something later."""
        heapq.heappush(self._timers, (self.now + delay, next(self.count), action, args))

    def has_timers(self, loop: "Loop") -> bool:
        armed = (args[1][0] for _, _, action, args in self._timers if action == loop.fire)
        return not all(handle.cancelled() for handle in armed)

    def run(self, seconds: float, done: Callable[[], object] | None = None) -> bool:
        """Let time pass, or stop early and return True once all is idle and `done()`."""
        if self.running:
            raise Stuck(
                "a task or callback cannot move the cluster's time, nor an async one make a "
                "blocking call: use run.sleep(), or a node from cluster.aio_coordinator()"
            )
        end, timers, outer = self.now + seconds, self._timers, asyncio._get_running_loop()
        self.running, budget = True, MAX_STEPS_AT_ONCE
        try:
            while True:
                budget = self._settle(budget)
                if done and done():
                    return True
                if not timers or timers[0][0] > end:
                    self.now = end
                    return False
                when, _, action, args = heapq.heappop(timers)
                if when > self.now + 10 * LATENESS:
                    budget = MAX_STEPS_AT_ONCE
                self.now = when
                action(*args)
        finally:
            self.running, self.current = False, None
            asyncio._set_running_loop(outer)

    def _settle(self, budget: int) -> int:
        ready = self.ready
        while True:
            while ready:
                loop, step = ready.popleft()
                loop.take(step)
                if not (budget := budget - 1):
                    raise Stuck(f"a loop spins without waiting for time to pass, in {step[2]!r}")
            for wake, event in list(self.sleepers.items()) if self.sleepers else ():
                if event.is_set():
                    del self.sleepers[wake]
                    wake()
            if not ready:
                return budget


class Clock:
    """One host's clocks. They run at `rate` times true time."""

    def __init__(self, world: World, rate: float = 1.0) -> None:
        self.world, self.rate = world, rate
        self.skew = 0.0
        """How far the wall clock has been set ahead."""
        self.offset = world.random.uniform(1e3, 1e4)

    def now(self) -> float:
        return self.offset + self.world.now * self.rate

    def wall(self) -> float:
        return self.world.epoch + self.skew + self.world.now * self.rate


class _Task(asyncio.Task[T]):
    """Hashed by birth and not by address, so that a set of tasks has the same order every time."""

    def __init__(self, work: Any, *, loop: "Loop", **options: Any) -> None:
        self._birth = next(loop.world.count)
        super().__init__(work, loop=loop, **options)

    def __hash__(self) -> int:
        return self._birth


class Loop(asyncio.AbstractEventLoop):
    """An event loop with tasks and timers, and no I/O. It can be stopped between any two steps."""

    def __init__(self, clock: Clock) -> None:
        self.world, self.clock = clock.world, clock
        self.stops = 0
        """How many faults hold the loop still."""
        self.asleep = 0.0
        """Time that the loop's clock did not count, as when a host is suspended."""
        self.before_step: Callable[[], None] | None = None
        self.dead = False
        self._held: list[Step] = []
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def take(self, step: Step) -> None:
        handle, context, callback, args = step
        if handle.cancelled():
            return
        if self.before_step and not self.stops:
            self.before_step()
        if self.stops:
            self._held.append(step)
            return
        if self.world.current is not self:
            self.world.current = self
            asyncio._set_running_loop(self)
        try:
            context.run(callback, *args)
        except Stuck:
            raise
        except Exception as error:
            self.call_exception_handler({"exception": error, "message": f"in {callback!r}"})

    def release(self) -> None:
        self.stops -= 1
        if not self.stops:
            self.world.ready.extendleft((self, step) for step in reversed(self._held))
            self._held.clear()

    def kill(self) -> None:
        """Unwind every task now. Left to the garbage collector, they would run at any moment."""
        self.dead, self.before_step, self.stops = True, None, 1
        self.release()
        self.world.after(0, self._reap, 100)

    def cancel_all(self) -> None:
        for task in list(self._tasks):
            task.cancel()

    def _reap(self, rounds: int) -> None:
        if self._tasks and rounds:
            self.cancel_all()
            self.world.after(0, self._reap, rounds - 1)

    def time(self) -> float:
        return self.clock.now() - self.asleep

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self.world.ready.append((self, (handle, context, callback, args)))
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._arm(when, (handle, context, callback, args))
        return handle

    def _arm(self, when: float, step: Step) -> None:
        delay = max(0.0, when - self.time()) / self.clock.rate + LATENESS
        self.world.after(delay, self.fire, when, step)

    def fire(self, when: float, step: Step) -> None:
        if self.dead or step[0].cancelled():
            return
        if self.time() < when:
            self._arm(when, step)
        else:
            self.world.ready.append((self, step))

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """Asyncio calls this. A cancelled timer is dropped when it comes due."""

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:  # type: ignore[override]
        task: asyncio.Task[T] = _Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.dead:
            error = context.get("exception", RuntimeError())
            error.add_note(context["message"])
            self.world.errors.append(error)

    def _refuse_io(self, *_: object, **__: object) -> NoReturn:
        raise Stuck("async code cannot do real I/O in a Cluster: use asyncio.to_thread")

    create_connection = create_unix_connection = create_server = getaddrinfo = _refuse_io
    add_reader = add_writer = sock_connect = subprocess_exec = subprocess_shell = _refuse_io

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False
