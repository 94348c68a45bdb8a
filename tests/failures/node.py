"""A candidate in a process of its own. It notes what it sees in a journal, and does as told."""

import faulthandler
import json
import logging
import os
import signal
import threading
import time
from functools import partial

from coordinator import Coordinator

ELECTION = "the-election"

now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)


class Me(logging.Handler):
    """What a test's functions are given, inside the candidate's process."""

    def __init__(self, journal, name, url, ttl, fence):
        super().__init__()
        self.node = name
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
        self.fence = None
        if fence:
            from coordinator.fences import SqlFence

            self.fence = SqlFence(fence)
        self.co = Coordinator(url, node=name, ttl=ttl)
        self.election = self.co.election(ELECTION, fences=[self.fence] if fence else [])
        self.election.on_elected(lambda term: self.note("elected", token=term.token))
        self.election.on_deposed(lambda term: self.note("deposed", token=term.token))
        self.go = threading.Event()
        """For a test to let a task go on."""

    def note(self, kind, **fields):
        line = json.dumps({**fields, "kind": kind, "at": now()}, default=str)
        os.write(self._journal, f"{line}\n".encode())

    def emit(self, record):
        event = getattr(record, "coordinator_event", "log")
        self.note(event, level=record.levelname, text=self.format(record))

    def freeze(self):
        """Stop the whole process at this very line, until the test thaws it."""
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    def sample(self):
        """The node believed that it led at some instant between `since` and the note's time."""
        while True:
            since = now()
            if (term := self.election.term) and term.active:
                self.note("believes", token=term.token, since=since)
            time.sleep(0.02)

    def obey(self, pipe):
        while True:
            try:
                function, arguments = pipe.recv()
            except EOFError:
                os._exit(1)
            try:
                pipe.send(function(self, *arguments))
            except Exception as error:
                pipe.send(error)


def main(pipe, group, service, **settings):
    os.setpgid(0, group)
    faulthandler.register(signal.SIGUSR1, open(f"{settings['journal']}.stacks", "w"))  # noqa: SIM115
    me = Me(**settings)
    logging.root.addHandler(me)
    logging.getLogger("coordinator").setLevel(logging.INFO)
    if service:
        service(me)
    threading.Thread(target=me.sample, daemon=True).start()
    threading.Thread(target=me.obey, args=[pipe], daemon=True).start()
    me.co.run()


def resign(me):
    me.election.resign()


def is_leader(me):
    return me.election.is_leader


def go(me):
    me.go.set()
