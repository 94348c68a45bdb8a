"""The real runtime: the engine's loop on a thread of its own, and user code on others."""

import asyncio
import contextvars
import inspect
import os
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from coordinator._errors import ConfigError
from coordinator._model import describe, described
from coordinator._runtime import clock
from coordinator._runtime.engine_loop import EngineLoop
from coordinator._runtime.log_queue import queued_logs

T = TypeVar("T")
Outcome: TypeAlias = tuple[Any, BaseException | None]

SIGNAL_POLL = 0.2
STOPPED = "this Coordinator has been stopped: make a new one"
FORKED = (
    "this Coordinator was in use when the process forked, and belongs to the parent: make a new "
    "one here, or use it only after the fork"
)


class Closed(ConfigError):
    """The coordinator has stopped, or belongs to the process that this one was forked from."""


class LoopThread:
    def __init__(self, name: str, *, engine: bool = False) -> None:
        kind = EngineLoop if engine else asyncio.SelectorEventLoop
        # With epoll, a forked child would share the set of watched sockets with its parent.
        self.loop = kind(selectors.PollSelector())
        serve = queued_logs()(self._serve) if engine else self._serve
        self.thread = threading.Thread(target=serve, name=name, daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        closing = self.loop.create_task(self.loop.shutdown_asyncgens())
        self.loop.run_until_complete(asyncio.wait([closing], timeout=1))
        self.loop.close()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        if self.thread is not threading.current_thread():
            self.thread.join(2)


class ThreadRuntime:
    """No thread is started until one is needed, so an unstarted coordinator can be forked."""

    keeps_threads = True

    def __init__(self) -> None:
        self.now: Callable[[], float] = clock.now
        self.user_loop: asyncio.AbstractEventLoop | None = None
        """Where async user code runs. Without one, it gets a thread of its own."""
        self.on_user_loop_closed: Callable[[], None] = lambda: None
        self._engine: LoopThread | None = None
        self._users: LoopThread | None = None
        self._closed: str | None = None
        self._lock = threading.RLock()

    def wall(self) -> float:
        return time.time()

    def note_alarm(self, alarm: object, moment: int | None) -> None:
        """Real time cannot be skipped."""

    def new_id(self) -> str:
        return os.urandom(8).hex()

    def forked(self) -> bool:
        """In the child: whether the engine was in use, and so belongs to the parent."""
        self._lock = threading.RLock()
        if self._engine:
            self._closed = FORKED
        return self._engine is not None

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._closed:
            raise Closed(self._closed)
        self._engine = self._engine or LoopThread("coordinator", engine=True)
        return self._engine.loop

    def soon(self, function: Callable[[], object]) -> None:
        with self._lock, suppress(Closed):
            self._loop().call_soon_threadsafe(function, context=contextvars.Context())

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            try:
                return asyncio.run_coroutine_threadsafe(work, self._loop())
            except Closed:
                work.close()
                raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            # A signal that the kernel gives to another thread is handled only when this one wakes.
            while threading.current_thread() is threading.main_thread() and not future.done():
                with suppress(TimeoutError):
                    future.exception(SIGNAL_POLL)
            if (error := future.exception()) is not None:
                raise error  # `result` would return None for one that is falsy.
            return future.result()
        except CancelledError:
            raise Closed(self._closed) from None
        finally:
            with suppress(RuntimeError):
                future.cancel()

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(work))
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._closed and caller and not caller.cancelling():
                raise Closed(self._closed) from None
            raise

    def wait(self, event: threading.Event, seconds: float) -> None:
        event.wait(seconds)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = STOPPED
        for thread in (self._engine, self._users):
            if thread:
                thread.close()

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await self._on_user_loop(lambda: function(*args))
        result = await self._on_thread(function, args)
        return await self._on_user_loop(lambda: result) if inspect.isawaitable(result) else result

    def _reply(self) -> tuple[asyncio.Future[Outcome], Callable[[Outcome], None]]:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Outcome] = loop.create_future()

        def deliver(outcome: Outcome) -> None:
            with suppress(RuntimeError):  # The engine has stopped, and nobody is waiting.
                loop.call_soon_threadsafe(reply.set_result, outcome)

        return reply, deliver

    async def _on_thread(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        reply, deliver = self._reply()

        def work() -> None:
            try:
                deliver((function(*args), None))
            except BaseException as error:
                deliver((None, described(error)))

        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[work], name="coordinator-call", daemon=True).start()
        return await self._outcome(reply, lambda: None)

    async def _on_user_loop(self, make: Callable[[], Awaitable[Any]]) -> Any:
        if self.user_loop is None:
            self._users = LoopThread("coordinator-async")
            self.user_loop = self._users.loop
        if self.user_loop.is_closed():
            self.on_user_loop_closed()
        loop, (reply, deliver) = self.user_loop, self._reply()
        started: list[asyncio.Task[Outcome]] = []

        async def work() -> Outcome:
            try:
                return await make(), None
            except BaseException as error:
                return None, described(error)

        def done(task: asyncio.Task[Outcome]) -> None:
            deliver((None, asyncio.CancelledError()) if task.cancelled() else task.result())

        def start() -> None:
            started.append(loop.create_task(work()))
            started[0].add_done_callback(done)

        def cancel() -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(lambda: started[0].cancel())

        loop.call_soon_threadsafe(start)
        return await self._outcome(reply, cancel)

    async def _outcome(self, reply: asyncio.Future[Outcome], cancel: Callable[[], None]) -> Any:
        cancelled = False
        while not reply.done():
            try:
                await asyncio.shield(reply)
            except asyncio.CancelledError:
                if not cancelled:
                    cancel()
                cancelled = True
                if self._closed:
                    break
        if cancelled:
            raise asyncio.CancelledError
        result, error = reply.result()
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        if error is not None:
            raise RuntimeError(f"the code raised {describe(error)}") from error
        return result
