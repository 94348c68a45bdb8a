"""A drill of the built-in bank, whose candidates report all that they do."""

import time
from collections.abc import Callable
from dataclasses import replace

from coordinator._drills import access
from coordinator._drills.bank import AMOUNT, SAVINGS, STEPS, TASK, Bank, interval_ms
from coordinator._drills.deployment import ELECTION, NODES, Deployment
from coordinator._drills.harness import Drill, Stalled, Stopped
from coordinator._drills.journal import AtBreakpoint, Point, Report
from coordinator._drills.observations import (
    Attempt,
    Belief,
    History,
    ObservedTask,
    ObservedWrite,
    Slots,
)
from coordinator._errors import Unavailable

_PAUSES: dict[Point, tuple[str, str]] = {
    "before-write": ("frozen", "just before it writes"),
    "in-transaction": ("frozen in a transaction", "inside its transaction, holding locks"),
}


class BankDrill(Drill):
    election = ELECTION
    mid_run = "between a debit and its credit"

    def __init__(
        self,
        deployment: Deployment,
        ttl: float,
        fenced: bool,
        seed: int,
        say: Callable[[float, str], None],
    ) -> None:
        super().__init__(deployment, ttl, fenced, seed, say)
        self._bank = Bank(deployment.bank)
        self._every, self._last_due = interval_ms(self.ttl), 0
        self._attempts: dict[tuple[str, float], Attempt] = {}
        self._waiting: list[AtBreakpoint] = []
        self._returned: list[Attempt] = []
        self._slots: list[Slots] = []

    def close(self) -> None:
        self._bank.close()

    def hear(self, report: Report) -> None:
        match report:
            case Belief():
                self.saw(report)
            case Attempt():
                self._attempts[report.node, report.start] = report
                if report.returned:
                    self._returned.append(report)
            case AtBreakpoint():
                self._waiting.append(report)

    def begin(self) -> None:
        self._bank.create()
        for node in NODES:
            self.launch(node)
        try:
            self.settle()
        except Stalled as stall:
            logs = "; ".join(f"{node}: {self.last_log_line(node)}" for node in NODES)
            raise Unavailable(f"the drill could not begin: {stall} ({logs})") from None

    def work(self) -> None:
        now = time.monotonic()
        self.wait(lambda: self._returned and self._returned[-1].start > now, "a transfer")
        self._read_slots()

    def last_work(self) -> None:
        last = self._last_due = int(time.time() * 1000) // self._every * self._every
        self.wait(lambda: self._returned and self._returned[-1].slot > last, "the next transfer")

    def successor(self, old: int) -> None:
        self._transfers_after(old, 1)

    def _transfers_after(self, old: int, count: int) -> Attempt:
        return self.wait(
            lambda: [attempt for attempt in self._returned if attempt.token > old][count - 1 :],
            f"a successor to token {old} to make a transfer",
        )[-1]

    def rerun(self, old: Stopped) -> None:
        key = [a.key for a in self._attempts.values() if a.token == old.token][-1]
        self.wait(
            lambda: any(attempt.key == key for attempt in self._returned),
            f"a successor to finish {old.node}'s transfer",
        )

    def break_at(self, point: Point) -> AtBreakpoint:
        self._waiting.clear()
        self.journal.set_breakpoint(point)
        try:
            return self.wait(lambda: self._waiting, "the leader to begin a transfer")[0]
        finally:
            self.journal.clear_breakpoint(point)

    def release(self, node: str) -> None:
        self.journal.release(node)

    def late_write(self, old: Stopped) -> None:
        self.release(old.node)
        self.say(f"{old.node}'s slow write reaches the bank: {self._held_write().outcome}")

    def _held_write(self) -> ObservedWrite:
        """What became of the write that the leader at the latest breakpoint was about to make."""
        old = self._waiting[0]
        return self.wait(
            lambda: [w for w in self.writes if w.token == old.token and w.end > old.at],
            f"{old.node} to try its write",
        )[0]

    def pause(self, point: Point) -> None:
        old, (name, where) = self.break_at(point), _PAUSES[point]
        node = old.node
        self.say(
            f"{node} reads the balance, {old.balance}, and checks that it still leads: it does"
        )
        with self.fault(name, node, f"{node} is frozen (SIGSTOP) {where}") as fault:
            with self.frozen(node):
                new, balance = self._transfers_after(old.token, 3), self._bank.balance(SAVINGS)
                self.say(f"{new.node} pays in {AMOUNT} at a time: the balance is {balance}")
                self.say(f"{node} wakes, knows nothing of that, and writes {old.balance + AMOUNT}")
            write = self._held_write()
            fault.took_effect = True
        balance = self._bank.balance(SAVINGS)
        self.say(
            {
                "accepted": f"the database ACCEPTS it: the balance is now {balance}",
                "refused": f"the database REFUSES it: token {old.token} is older than {new.token}",
                "failed": "the write fails: its transaction was ended",
            }[write.outcome]
        )

    def ahead_by(self, node: str) -> float:
        if not self._returned or (last := self._returned[-1]).node != node:
            return 0
        return last.slot / 1000 - (time.time() - (time.monotonic() - last.start))

    def _read_slots(self) -> None:
        """The store prunes old records, so those are kept. Duplicates stay, for the checker."""
        if fresh := access.slots(self.deployment.url):
            self._slots = [old for old in self._slots if old.first < fresh[0].first] + fresh

    def history(self, scenario: str) -> History:
        self._read_slots()
        first = min(attempt.slot for attempt in self._attempts.values())
        return replace(
            super().history(scenario),
            tasks=(ObservedTask(TASK, self._every, first, self._last_due, tuple(STEPS)),),
            attempts=tuple(self._attempts.values()),
            slots=tuple(self._slots),
            ledger=self._bank.ledger(),
            accounts=self._bank.accounts(),
        )
