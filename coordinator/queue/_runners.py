"""Where a worker's handlers run, and how it waits for them: on threads, or as asyncio tasks."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol, TypeAlias

from sqlalchemy.util import await_only, greenlet_spawn

from coordinator.queue._django import close_old_django_connections

Job: TypeAlias = Callable[[], None]

CLOSE_WAIT = 1.0
"""Seconds that jobs get to end when their worker has."""


class Runner(Protocol):
    def start(self, job: Job) -> Callable[[], object]:
        """Run blocking code, which raises nothing. Returns what cancels it, if that can be done."""

    def wake(self) -> None:
        """End the current `wait`, or else the next. Jobs and signal handlers may call this."""

    def wait(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Threads:
    """They are daemons, unlike an executor's, so that a hung handler cannot keep the process."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle: SimpleQueue[None] = SimpleQueue()
        self._wakes: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, safe in a signal handler.
        self._threads: list[threading.Thread] = []

    def start(self, job: Job) -> Callable[[], object]:
        if self._idle.empty():
            thread = threading.Thread(target=self._work, name="coordinator-handler", daemon=True)
            thread.start()
            self._threads.append(thread)
        else:
            self._idle.get()
        self._jobs.put(job)
        return lambda: None

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            with suppress(Exception):  # A connection that cannot be closed must not end the thread.
                close_old_django_connections()
            self._idle.put(None)

    def wake(self) -> None:
        self._wakes.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._wakes.get(timeout=max(0, seconds))
        for _ in range(self._wakes.qsize()):
            self._wakes.get()

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        with suppress(Empty):
            for _ in self._threads:
                self._idle.get(timeout=CLOSE_WAIT)


class Tasks:
    """Each job has a greenlet, in which its blocking calls are awaits on the caller's loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, job: Job) -> Callable[[], object]:
        task = self._loop.create_task(greenlet_spawn(job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # Queued behind the task's first step, so that the job always starts, and reports its end.
        return lambda: self._loop.call_soon(task.cancel)

    def wake(self) -> None:
        self._woken.set()

    def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        await_only(self._woken.wait())
        timer.cancel()
        self._woken.clear()

    def close(self) -> None:
        if self._tasks:
            await_only(asyncio.wait(self._tasks, timeout=CLOSE_WAIT))
        for task in self._tasks:
            task.cancel()
