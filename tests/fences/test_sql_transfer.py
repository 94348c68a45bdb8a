"""Real leaders are killed and frozen at every point of a transfer, and the books are audited."""

import json
import os
import signal
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from coordinator import Coordinator
from examples.bank_transfer import AMOUNT, TABLES
from tests.fences.transfers import stand
from tests.support import wait_for
from tests.support.databases import Db

POINTS = ["before debit", "inside debit", "before credit", "inside credit", "after credit"]
UNDOING = "undoing debit"
PATIENCE = 120


@dataclass
class Case:
    fault: str
    point: str
    db: Db
    name: str
    seen: set = field(default_factory=set)
    """The points that the successor has passed, each with its run's key."""

    def reach(self, run, point):
        self.seen.add((run.key, point))

    def entries(self):
        return self.db.sql("SELECT run, step, token FROM entry")


def make_case(db, fault, point):
    name = f"{fault} {point}".replace(" ", "_")
    db.sql(f"CREATE SCHEMA {name}")
    where = (
        {"database": name}
        if db.kind == "mysql"
        else {"query": {"options": f"-csearch_path={name}"}}
    )
    own = Db(db.by(**where).render_as_string(False))
    for statement in ["DROP TABLE entry", *TABLES]:
        own.sql(statement)
    if point == UNDOING:
        own.sql("UPDATE account SET closed = true WHERE name = 'bob'")
    return Case(fault, point, own, name)


def audit(case, key, token, before):
    """What is wrong, given the victim's run and token, and the rows when it was replaced."""
    wrong, steps, entries = set(), defaultdict(list), case.entries()
    for run, step, _ in entries:
        steps[run].append(step)
    whole = ["debit", "refund"] if case.point == UNDOING else ["credit", "debit"]
    for taken in [steps[key], *steps.values()]:
        if len(taken) != len(set(taken)):
            wrong.add("doubled")
        if sorted(set(taken)) != whole:
            wrong.add("missed")
    if sum(row[2] == token for row in entries) != sum(row[2] == token for row in before):
        wrong.add("stale")
    balances = dict(case.db.sql("SELECT name, balance FROM account"))
    moved = 0 if case.point == UNDOING else AMOUNT * len(steps)
    if balances != {"alice": 1_000_000 - moved, "bob": moved}:
        wrong.add("money")
    return wrong


@pytest.mark.parametrize(
    ("db", "store", "guarded"),
    [
        *(
            ("postgresql", store, guarded)
            for store in ("etcd", "zookeeper")
            for guarded in (True, False)
        ),
        ("mysql", "mysql", True),
    ],
    indirect=["db", "store"],
)
def test_a_kill_or_freeze_at_any_point(db, store, sandbox, pytestconfig, guarded):
    points = [*POINTS, UNDOING] if guarded else POINTS
    if db.kind == "mysql":  # Each case makes its own tables, which is slow there.
        points = ["inside credit", UNDOING]
    cases = [make_case(db, fault, point) for fault in ("kill", "freeze") for point in points]
    victims = [[case.name, case.db.url, case.fault, case.point] for case in cases]
    plan = json.dumps({"store": store, "guarded": guarded, "victims": victims})
    environment = {**os.environ, "PLAN": plan, "PYTHONPATH": str(pytestconfig.rootpath)}
    command = [sys.executable, "-m", "tests.fences.transfers"]
    sandbox.spawn(command, sandbox.folder / "victims.log", env=environment)

    struck, standing, before = {}, {}, {}
    for case in cases:
        note = sandbox.folder / f"{case.name}.struck"
        wait_for(note.exists, PATIENCE, note.name)
        struck[case.name] = json.loads(note.read_text())

    with Coordinator(store, ttl=30, drain=PATIENCE) as co:
        for case in cases:
            standing[case.name] = stand(co, case.name, case.db.url, guarded, case.reach)
        for case in cases:
            pid, key, token = struck[case.name]
            assert standing[case.name][1].wait(PATIENCE).token > token
            before[case.name] = case.entries()
            # With no fence, nothing ends a frozen transaction, and the successor waits behind it.
            last = UNDOING if case.point == UNDOING else "returned" if guarded else "before debit"
            wait_for(lambda c=case, goal=(key, last): goal in c.seen, PATIENCE, case.name)
            if case.fault == "freeze":
                os.kill(pid, signal.SIGCONT)
        for case in cases:
            if case.fault == "freeze":
                wait_for((sandbox.folder / f"{case.name}.ended").exists, PATIENCE, case.name)
    for bank, _ in standing.values():
        bank.close()

    found = {c.name: audit(c, *struck[c.name][1:], before[c.name]) for c in cases}
    if guarded:
        assert found == {case.name: set() for case in cases}
    else:
        harmless = {name for name, wrong in found.items() if not wrong}
        assert harmless <= {"kill_before_debit", "kill_inside_debit"}
        assert found["kill_before_credit"] >= {"doubled", "money"}
        assert "stale" in found["freeze_before_debit"] & found["freeze_inside_credit"]


@pytest.mark.parametrize("db", ["postgresql", "sqlite"], indirect=True)
def test_the_example_runs(db, sandbox, pytestconfig):
    db.sql("DROP TABLE entry")
    log = sandbox.folder / "example.log"
    process = sandbox.spawn(
        [sys.executable, pytestconfig.rootpath / "examples" / "bank_transfer.py"],
        log,
        env={**os.environ, "COORDINATOR_URL": "sqlite:///store.db", "BANK_URL": db.url},
    )
    wait_for(lambda: "'bob': 20" in log.read_text(), PATIENCE)
    process.terminate()
    assert process.wait(PATIENCE) == 0
    assert db.sql("SELECT sum(balance) FROM account") == [(1_000_000,)]
