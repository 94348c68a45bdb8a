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
from coordinator._drills.deployment import ELECTION, SETTINGS, BankSettings
from coordinator._drills.journal import AtBreakpoint, Journal, Point
from coordinator._drills.observations import Attempt, Belief, LedgerEntry, ObservedWrite
from coordinator._model import to_ms
from coordinator.fences import SqlFence


class BankService:
    def __init__(self, settings: BankSettings) -> None:
        self._settings = settings
        self._node = settings.node
        self._journal = Journal(Path(settings.folder))
        self._bank = Bank(settings.bank)
        self._fence = SqlFence(settings.bank) if settings.fenced else None
        self._skew = 0.0

    def serve(self) -> None:
        true_time = time.time
        time.time = lambda: true_time() + self._skew
        co = Coordinator(self._settings.url, node=self._node, ttl=self._settings.ttl)
        self._election = co.election(ELECTION, fences=[self._fence] if self._fence else [])
        self._election.on_elected(self._report_belief)
        self._election.task(name=TASK, every=f"{interval_ms(self._settings.ttl)}ms")(self._transfer)
        threading.Thread(target=self._keep_asking, daemon=True).start()
        co.run()

    def _keep_asking(self) -> None:
        """On a thread of its own, so that it asks before the engine can when a freeze ends."""
        while True:
            self._report_belief(self._election.term)
            self._skew = self._journal.skew(self._node)
            time.sleep(self._settings.ttl / 400)

    def _report_belief(self, term: Term | None) -> None:
        before = time.monotonic()
        if term and term.active:
            self._journal.report(Belief(self._node, term.token, time.monotonic(), before))

    def _transfer(self, run: Run) -> None:
        self._report_belief(run.term)
        slot = to_ms(run.scheduled_at)
        attempt = Attempt(self._node, run.token, TASK, slot, run.key, run.attempt, time.monotonic())
        self._journal.report(attempt)
        try:
            for step, (account, amount) in STEPS.items():
                entry = LedgerEntry(self._node, run.token, "write", run.key, step, account, amount)
                self._step(run, entry)
            attempt = replace(attempt, returned=True)
        finally:
            self._journal.report(replace(attempt, end=time.monotonic()))

    def _step(self, run: Run, entry: LedgerEntry) -> None:
        # Without the fence, this is as careful as code can be: it looks before it writes.
        if not self._fence and self._bank.has(entry.run, entry.step):
            return
        balance = self._bank.balance(entry.account)
        run.check()
        self._wait_if_asked("before-write", entry, balance)
        wrote = False

        def post(tx: Connection) -> None:
            nonlocal wrote
            wrote = True
            self._bank.post(tx, entry, balance + entry.amount)
            self._wait_if_asked("in-transaction", entry, balance)

        write = ObservedWrite(
            self._node, run.token, time.monotonic(), 0, "failed", entry.run, entry.step
        )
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

    def _wait_if_asked(self, point: Point, entry: LedgerEntry, balance: int) -> None:
        """Breakpoints lie in the middle of a transfer, where a fault does the most harm."""
        if entry.account == SAVINGS and self._journal.hit_breakpoint(point, self._node):
            self._journal.report(AtBreakpoint(self._node, entry.token, balance, time.monotonic()))
            while self._journal.holds(self._node):
                time.sleep(0.005)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    BankService(BankSettings(**json.loads(os.environ[SETTINGS]))).serve()
