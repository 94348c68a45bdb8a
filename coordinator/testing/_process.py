"""One node in virtual time: the real runtime, with its clocks, loops and threads swapped."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from coordinator._runtime.threads import Closed, Outcome, ThreadRuntime
from coordinator.testing._world import Clock, Loop, Stuck, World

T = TypeVar("T")

LONGEST_WAIT = 3600.0
"""Virtual seconds for which a test's own blocking call lets time pass."""
LONGEST_TURN = 30.0
"""Real seconds for which sync user code may keep everything else waiting."""


class _Current(threading.local):
    thread: "UserThread | None" = None


_current = _Current()


class Killed(BaseException):
    """Unwinds the sync code of a node that has crashed."""


class UserThread:
    """A real thread for sync user code. It runs as a step of its loop, while all else waits."""

    def __init__(self, loop: "UserLoop", work: Callable[[], Any], end: Callable[[Outcome], None]):
        self._loop, self._work, self._end = loop, work, end
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._parked = True
        loop.threads[self] = None
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[self._live], daemon=True).start()
        self.wake()

    def wake(self, *_: object) -> None:
        if self._parked:
            self._parked = False
            self._loop.call_soon(self._take_turn)

    def park(self) -> None:
        """On the thread itself: give the turn back, until somebody calls `wake`."""
        if not self._loop.dead:
            self._parked = True
            self._back.release()
            self._go.acquire()
        if self._loop.dead:
            raise Killed

    def _take_turn(self) -> None:
        self._go.release()
        if not self._back.acquire(timeout=LONGEST_TURN):
            raise Stuck(
                f"a task or callback has blocked for {LONGEST_TURN:g} real seconds, and nothing "
                "else runs meanwhile: wait with run.sleep(), not on a lock, queue or event"
            )

    def _live(self) -> None:
        _current.thread = self
        self._go.acquire()
        try:
            self._end((None if self._loop.dead else self._work(), None))
        except BaseException as error:
            self._end((None, error))
        finally:
            del self._loop.threads[self]
            self._back.release()


class UserLoop(Loop):
    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.threads: dict[UserThread, None] = {}

    @property
    def idle(self) -> bool:
        """No user code is under way, or waits for a timer."""
        return self.dead or not (self.threads or self._tasks or self.world.has_timers(self))

    def kill(self) -> None:
        super().kill()
        # At once, so that no user code takes one more ordinary step.
        self.cancel_all()
        for thread in list(self.threads):
            thread.wake()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()

        def end(outcome: Outcome) -> None:
            result, error = outcome
            if not future.done():
                future.set_result(result) if error is None else future.set_exception(error)

        UserThread(self, partial(func, *args), end)
        return future


class Process(ThreadRuntime):
    keeps_threads = False

    def __init__(self, world: World, rate: float = 1.0) -> None:
        super().__init__()
        self.world, self.clock = world, Clock(world, rate)
        self.now = self.clock.now
        self.engine_loop, self.app_loop = Loop(self.clock), UserLoop(self.clock)  # type: ignore[abstract]
        self.user_loop = self.app_loop
        self.loops: tuple[Loop, ...] = (self.engine_loop, self.app_loop)
        self.alarms: dict[object, int] = {}

    @property
    def dead(self) -> bool:
        return self.engine_loop.dead

    def crash(self) -> None:
        self._closed = self._closed or "this node has crashed: make a new one"
        self.close()
        # Whoever still holds one of its terms finds it over.
        self.clock.offset += 1e9

    def close(self) -> None:
        self._closed = self._closed or "this Coordinator has been stopped: make a new one"
        if not self.dead:
            for loop in self.loops:
                loop.kill()

    def wall(self) -> float:
        return self.clock.wall()

    def note_alarm(self, alarm: object, moment: int | None) -> None:
        if moment is None:
            self.alarms.pop(alarm, None)
        else:
            self.alarms[alarm] = moment

    def new_id(self) -> str:
        return f"{self.world.random.getrandbits(64) ^ self.world.id_mask:016x}"

    def _loop(self) -> Loop:
        if self._closed:
            raise Closed(self._closed)
        return self.engine_loop

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        if self._closed:
            work.close()
        return self._loop().create_task(work)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        thread = _current.thread
        if not thread and self.engine_loop.stops:
            work.close()
            raise Stuck("this node is frozen, so the call would never return: thaw it first")
        task = self._start(work)
        try:
            if thread:
                task.add_done_callback(thread.wake)
                while not task.done():
                    thread.park()
            else:
                finish(self.world, task)
            return task.result()
        except asyncio.CancelledError:
            raise Closed(self._closed) from None
        finally:
            task.cancel()

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        task, done = self._start(work), asyncio.get_running_loop().create_future()
        task.add_done_callback(lambda _: None if done.done() else done.set_result(None))
        try:
            await done
        finally:
            task.cancel()
        return task.result()

    def wait(self, event: threading.Event, seconds: float) -> None:
        if not (thread := _current.thread):
            self.world.run(seconds, event.is_set)
        elif not event.is_set():
            timer = self.app_loop.call_later(seconds, thread.wake)
            self.world.sleepers[thread.wake] = event
            try:
                thread.park()
            finally:
                timer.cancel()
                self.world.sleepers.pop(thread.wake, None)

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.dead:
            raise asyncio.CancelledError
        return await super().call(function, *args)

    async def _on_thread(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        reply, deliver = self._reply()
        UserThread(self.app_loop, partial(function, *args), deliver)
        return await self._outcome(reply, lambda: None)


def finish(world: World, task: asyncio.Task[T]) -> T:
    """Let time pass until the task is done."""
    if not world.run(LONGEST_WAIT, task.done):
        task.cancel()
        raise Stuck(f"the call had not returned after {LONGEST_WAIT:g} s of the cluster's time")
    return task.result()
