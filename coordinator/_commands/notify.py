"""A crontab's pings and failure hooks. No run, and no change of leader, ever waits for one."""

import json
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import islice
from logging import WARNING
from typing import Any, Literal
from urllib.parse import urlsplit

from coordinator._backoff import backoff
from coordinator._commands import environment, notify_process
from coordinator._commands.crontab import CrontabEntry
from coordinator._model import describe
from coordinator._store.client import Client
from coordinator._tasks.masking import mask
from coordinator._tasks.tail import Tail

AT_ONCE = 16
"""Pings, and as many hooks."""
MAX_WAITING = 8
"""Pings of one entry, and as many hooks. Past that the oldest is dropped."""
PING_TRIES = 3
LONGEST_FLUSH = 5.0
_STUCK_AFTER = 30.0
"""Seconds past its own limit, as when it is stuck on a network mount."""


class Notifier:
    """Safe on any thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pings = _Queues(partial(self._complain, "ping failed"))
        self._hooks = _Queues(partial(self._complain, "on_failure failed"))

    def ping(self, entry: CrontabEntry, suffix: Literal["/start", "", "/fail"]) -> None:
        if entry.ping:
            parts = urlsplit(entry.ping)
            path = parts.path.rstrip("/") + suffix if suffix else parts.path
            url = parts._replace(path=path).geturl()
            self._pings.add(entry.name, partial(_ping, url, entry.notify_timeout))

    def run_hook(self, entry: CrontabEntry, told: dict[str, str], tail: Tail) -> None:
        def run(command: str) -> str:
            secrets = {*self._client.passwords(), *entry.secrets, *tail.secrets}
            texts, _ = tail.texts(secrets)
            stdin = "".join(texts[name].rstrip("\n") + "\n" for name in sorted(texts, reverse=True))
            launch = asdict(environment.launch_of(entry, command, told))
            return mask(_send(launch=launch, stdin=stdin, limit=entry.notify_timeout), secrets)

        if entry.on_failure:
            self._hooks.add(entry.name, partial(run, entry.on_failure))

    def flush(self) -> None:
        """Before an exit. Those that have begun by the end of it go on without us."""
        deadline = time.monotonic() + LONGEST_FLUSH
        for queues in (self._pings, self._hooks):
            queues.wait(deadline - time.monotonic())

    def _complain(self, event: str, task: str, problem: str) -> None:
        self._client.events.emit(WARNING, event, task=task, error=problem)


def _ping(url: str, limit: float) -> str:
    for pause in (0.0, *islice(backoff(2.0, 0.5), PING_TRIES - 1)):
        time.sleep(pause)
        problem = _send(url=url, limit=limit / PING_TRIES)
        if not problem or problem.startswith("HTTP status 4"):
            break
    return problem


def _send(**request: Any) -> str:
    """What went wrong, or nothing."""
    argv = [sys.executable, "-I", "-S", notify_process.__file__]
    done = subprocess.run(
        argv,
        input=json.dumps(request).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        timeout=request["limit"] + _STUCK_AFTER,
    )
    if done.returncode == -signal.SIGALRM:
        return f"no answer within {request['limit']:.3g}s"
    return f"its process exited with {done.returncode}" if done.returncode else done.stdout.decode()


class _Queues:
    """One queue for each entry, so that an entry's pings keep their order and take one thread."""

    def __init__(self, complain: Callable[[str, str], None]) -> None:
        self._complain = complain
        self._changed = threading.Condition()
        self._waiting: dict[str, deque[Callable[[], str]]] = {}
        self._busy: set[str] = set()
        self._threads = 0

    def add(self, name: str, send: Callable[[], str]) -> None:
        with self._changed:
            queue = self._waiting.setdefault(name, deque(maxlen=MAX_WAITING))
            if len(queue) == MAX_WAITING:
                self._complain(name, "one was dropped, since they come faster than they end")
            queue.append(send)
            if self._threads < AT_ONCE and name not in self._busy:
                # Without a thread, it waits for the next `add`.
                try:
                    threading.Thread(
                        target=self._work, name="coordinator-notify", daemon=True
                    ).start()
                except RuntimeError as error:
                    return self._complain(name, describe(error))
                self._threads += 1

    def wait(self, limit: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, limit)

    def _work(self) -> None:
        name = None
        while True:
            with self._changed:
                self._busy -= {name}
                name = next((each for each in self._waiting if each not in self._busy), None)
                if name is None:
                    self._threads -= 1
                    return self._changed.notify_all()
                self._busy.add(name)
                queue = self._waiting.pop(name)
                send = queue.popleft()
                if queue:  # At the back, so that the entries take turns.
                    self._waiting[name] = queue
            try:
                problem = send()
            except Exception as error:
                problem = describe(error)
            if problem:
                self._complain(name, problem)
