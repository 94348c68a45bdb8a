"""One candidate of a drill: a small bank service on the public API, which reports what it does."""

import json
import logging
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from coordinator import Coordinator, Run, StaleToken, Term
from coordinator._drills.bank import SAVINGS, STEPS, TASK, Bank, interval_ms
from coordinator._drills.history import Attempt, Belief, Entry, Write
from coordinator._drills.journal import Caught, Journal, Point
from coordinator._drills.stage import BRIEF, ELECTION, Brief
from coordinator._model import to_ms
from coordinator.fences import SqlFence


class Teller:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._node = brief.node
        self._journal = Journal(Path(brief.folder))
        self._bank = Bank(brief.bank)
        self._fence = SqlFence(brief.bank) if brief.fenced else None
        self._skew = 0.0

    def serve(self) -> None:
        true_time = time.time
        time.time = lambda: true_time() + self._skew
        co = Coordinator(self._brief.url, node=self._node, ttl=self._brief.ttl)
        self._election = co.election(ELECTION, fences=[self._fence] if self._fence else [])
        self._election.on_elected(self._testify)
        self._election.task(name=TASK, every=f"{interval_ms(self._brief.ttl)}ms")(self._transfer)
        threading.Thread(target=self._keep_asking, daemon=True).start()
        co.run()

    def _keep_asking(self) -> None:
        """On a thread of its own, so that it asks before the engine can when a freeze ends."""
        while True:
            self._testify(self._election.term)
            self._skew = self._journal.skew(self._node)
            time.sleep(self._brief.ttl / 400)

    def _testify(self, term: Term | None) -> None:
        before = time.monotonic()
        if term and term.active:
            self._journal.report(Belief(self._node, term.token, time.monotonic(), before))

    def _transfer(self, run: Run) -> None:
        self._testify(run.term)
        slot = to_ms(run.scheduled_at)
        attempt = Attempt(self._node, run.token, TASK, slot, run.key, run.attempt, time.monotonic())
        self._journal.report(attempt)
        try:
            for step, (account, amount) in STEPS.items():
                self._step(
                    run, Entry(self._node, run.token, "write", run.key, step, account, amount)
                )
            attempt = replace(attempt, returned=True)
        finally:
            self._journal.report(replace(attempt, end=time.monotonic()))

    def _step(self, run: Run, entry: Entry) -> None:
        # Without the fence, this is as careful as code can be: it looks before it writes.
        if not self._fence and self._bank.has(entry.run, entry.step):
            return
        balance = self._bank.balance(entry.account)
        run.check()
        self._pass("before-write", entry, balance)
        wrote = False

        def post(tx: Connection) -> None:
            nonlocal wrote
            wrote = True
            self._bank.post(tx, entry, balance + entry.amount)
            self._pass("in-transaction", entry, balance)

        write = Write(self._node, run.token, time.monotonic(), 0, "failed", entry.run, entry.step)
        try:
            if self._fence:
                self._fence.once(run, entry.step, post)
            else:
                with self._bank.engine.begin() as tx:
                    post(tx)
            write = replace(write, outcome="accepted")
        except StaleToken:
            write = replace(write, outcome="refused")
            raise
        finally:
            # A replayed step is no write.
            if wrote or write.outcome != "accepted":
                self._journal.report(replace(write, end=time.monotonic()))

    def _pass(self, point: Point, entry: Entry, balance: int) -> None:
        """Traps lie in the middle of a transfer, where a fault does the most harm."""
        if entry.account == SAVINGS and self._journal.spring(point, self._node):
            self._journal.report(Caught(self._node, entry.token, balance, time.monotonic()))
            while self._journal.holds(self._node):
                time.sleep(0.005)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    Teller(Brief(**json.loads(os.environ[BRIEF]))).serve()
