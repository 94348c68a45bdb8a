"""Judges a history against the six promises. It knows nothing of how the engine keeps them."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from coordinator._drills.observations import Attempt, Belief, History, LedgerEntry, ObservedTask

Outcome: TypeAlias = Literal["held", "broke", "could not tell"]

PATIENCE = 5
"""How many TTLs without a fault must pass before the lack of a leader is a broken promise."""


@dataclass(frozen=True, slots=True)
class Judgement:
    number: int
    promise: str
    outcome: Outcome
    details: tuple[str, ...]
    """Each breach, or else one line on what was seen or missing. Escape them before showing."""
    visible: bool = True
    """False if this kind of drill cannot see the promise, which then counts for nothing."""


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    promises: tuple[Judgement, ...]
    findings: tuple[str, ...]
    """What broke besides the promises: the user's own check, or their limit on failover."""
    doubts: tuple[str, ...]
    """Why the drill proves nothing even if no promise broke."""
    terms: tuple[Belief, ...]
    """Each term's whole belief, in order of beginning."""
    failover_seconds: tuple[float, ...]
    stale_writes_refused: int
    stale_entries: tuple[LedgerEntry, ...]

    @property
    def passed(self) -> bool:
        return self.outcome == "held"

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "outcome": self.outcome,
            "failover_seconds": [round(seconds, 4) for seconds in self.failover_seconds],
            "stale_writes_refused": self.stale_writes_refused,
            "stale_writes_landed": len(self.stale_entries),
            "promises": [asdict(promise) for promise in self.promises],
            "findings": list(self.findings),
            "doubts": list(self.doubts),
        }


def check(history: History) -> Verdict:
    terms, stale = _terms(history), list(_stale(history))
    promises = [
        _judge(1, "Tokens rise", _falling_tokens(terms), len(terms), "term"),
        _judge(
            2,
            "Stale writes never land",
            _stale_writes(history, terms, stale),
            sum(entry.kind != "raise" for entry in history.ledger),
            "write",
        ),
        _judge(3, "No two believers", _overlaps(terms), len(terms), "term"),
        _judge(
            4,
            "Every slot is accounted for",
            (breach for task in history.tasks for breach in _unaccounted(history, task)),
            sum(len(task.due) for task in history.tasks),
            "slot",
        ),
        _judge(
            5,
            "Effects happen once",
            _wrong_effects(history, stale),
            sum(bool(entry.step) for entry in history.ledger),
            "effect",
        ),
        _somebody_leads(history, terms),
    ]
    reasons = {each.promise: each.reason for each in history.unseen}
    promises = [
        replace(each, outcome="could not tell", details=(reasons[each.number],), visible=False)
        if each.number in reasons and each.outcome != "broke"
        else each
        for each in promises
    ]
    findings = tuple(_findings(history))
    doubts = [
        f"the fault {fault.name} did not take effect on {fault.node or 'the store'}"
        for fault in history.faults
        if not fault.took_effect
    ]
    doubts += _unseen_terms(history, terms)
    doubts += [f"your check {c.summary} {c.when}" for c in history.checks if c.status is None]
    doubts += history.doubts
    if not history.faults:
        doubts.append("no fault was injected")
    outcomes = {promise.outcome for promise in promises if promise.visible}
    outcome: Outcome = "could not tell" if doubts or "could not tell" in outcomes else "held"
    return Verdict(
        outcome="broke" if findings or "broke" in outcomes else outcome,
        promises=tuple(promises),
        findings=findings,
        doubts=tuple(doubts),
        terms=tuple(terms),
        failover_seconds=tuple(_failovers(history, terms)),
        stale_writes_refused=sum(write.outcome == "refused" for write in history.writes),
        stale_entries=tuple(entry for entry, _ in stale),
    )


def _judge(number: int, promise: str, breaches: Iterator[str], seen: int, what: str) -> Judgement:
    if found := tuple(breaches):
        return Judgement(number, promise, "broke", found)
    if not seen:
        return Judgement(number, promise, "could not tell", (f"no {what} was recorded",))
    return Judgement(number, promise, "held", (f"{seen} {what}{'s' * (seen > 1)} checked",))


def _findings(history: History) -> Iterator[str]:
    if broken := next((each for each in history.checks if each.broke), None):
        freeze = next((each for each in history.freezes if each.check == broken), None)
        when = f"after a freeze of {freeze.place}, {freeze.moment}" if freeze else broken.when
        yield f"Your check {broken.summary} {when}"
        if freeze and freeze.cause:
            yield f"Likely cause: {freeze.cause}."
    if (limit := history.max_failover) is not None and (history.leaderless or 0) > limit:
        yield f"There was no leader for {history.leaderless:.2f} s, past the limit of {limit:g} s"


def _terms(history: History) -> list[Belief]:
    terms: dict[tuple[str, int], Belief] = {}
    for seen in history.beliefs:
        terms[seen.node, seen.token] = seen.joined(terms.get((seen.node, seen.token), seen))
    # A lone sighting that a pause interrupted is dated by when it was asked for.
    return sorted(terms.values(), key=lambda term: (min(term.since, term.until), term.token))


def _unseen_terms(history: History, terms: list[Belief]) -> Iterator[str]:
    """Promises 1 and 3 are judged from beliefs, so a term without any has escaped both."""
    wrote = {(entry.token, entry.node) for entry in history.ledger if entry.kind != "raise"}
    wrote |= {(write.token, write.node) for write in history.writes if write.outcome == "accepted"}
    for token, node in sorted(wrote - {(term.token, term.node) for term in terms}):
        if token:
            yield f"{node} wrote with token {token}, and was never seen to lead with it"


def _falling_tokens(terms: list[Belief]) -> Iterator[str]:
    for earlier, later in pairwise(terms):
        if later.token <= earlier.token:
            yield (
                f"{later.node} led with token {later.token} after {earlier.node}'s {earlier.token}"
            )


def _stale(history: History) -> Iterator[tuple[LedgerEntry, LedgerEntry]]:
    """Each change that a resource took from an older term, with the newer one before it."""
    newest: dict[str, LedgerEntry] = {}
    for entry in history.ledger:
        if entry.token:
            top = newest.setdefault(entry.resource, entry)
            if entry.token < top.token:
                yield entry, top
            else:
                newest[entry.resource] = entry


def _stale_writes(
    history: History, terms: list[Belief], stale: list[tuple[LedgerEntry, LedgerEntry]]
) -> Iterator[str]:
    for entry, top in stale:
        yield (
            f"the {entry.resource} took {entry.node}'s {entry.kind} with token {entry.token} "
            f"after {top.node}'s with token {top.token}"
        )
    yield from _false_refusals(history)
    if stale:
        yield from _wrong_balances(history)
        return
    # A ledger may not show the raises, but a term begins only after its own.
    for write in history.writes:
        if write.outcome == "accepted" and write.token:
            for term in terms:
                if term.token > write.token and term.since < write.start:
                    yield (
                        f"{write.node}'s write with token {write.token} was accepted, though it "
                        f"began after {term.node} led with token {term.token}"
                    )
                    break


def _false_refusals(history: History) -> Iterator[str]:
    """A term may try one write twice, so any try that was not refused accounts for one entry."""
    landed = Counter((e.node, e.token, e.run, e.step) for e in history.ledger if e.kind == "write")
    tries = defaultdict(list)
    for write in history.writes:
        tries[write.node, write.token, write.run, write.step].append(write.outcome)
    for (node, token, run, step), outcomes in tries.items():
        refused = outcomes.count("refused")
        if refused and landed[node, token, run, step] > len(outcomes) - refused:
            what = f"step {step} of run {run}" if step else "write"
            yield f"{node}'s {what} with token {token} was refused, and is in the ledger"


def _wrong_balances(history: History) -> Iterator[str]:
    for account in history.accounts:
        due = account.opening + sum(e.amount for e in history.ledger if e.account == account.name)
        if account.closing != due:
            yield f"account {account.name} holds {account.closing}, and its ledger makes it {due}"


def _overlaps(terms: list[Belief]) -> Iterator[str]:
    longest = None
    for term in terms:
        if longest and (both := min(longest.until, term.until) - term.since) > 0:
            yield (
                f"{longest.node} (token {longest.token}) and {term.node} (token {term.token}) "
                f"both believed for {both:.3g} s"
            )
        if not longest or term.until > longest.until:
            longest = term


def _attempts(history: History, task: ObservedTask) -> dict[int, list[Attempt]]:
    by_slot = defaultdict(list)
    for attempt in history.attempts:
        if attempt.task == task.name:
            by_slot[attempt.slot].append(attempt)
    return by_slot


def _unaccounted(history: History, task: ObservedTask) -> Iterator[str]:
    records = sorted((r for r in history.slots if r.task == task.name), key=lambda r: r.first)
    for earlier, later in pairwise(records):
        if later.first <= earlier.last:
            yield f"slot {later.first} of {task.name} is both {earlier.outcome} and {later.outcome}"
    due, covered = task.due, 0
    for record in records:
        if record.outcome != "skipped" and record.last != record.first:
            yield f"slots {record.first} to {record.last} of {task.name} {record.outcome} as one"
        if covered < len(due) and due[covered] < record.first:
            yield f"{task.name} has no record from slot {due[covered]} until slot {record.first}"
        covered = max(covered, bisect_right(due, record.last))
    if covered < len(due):
        yield f"{task.name} has no record from slot {due[covered]} on"

    by_slot = _attempts(history, task)
    ended = {record.first: record.outcome for record in records}
    skipped = [record for record in records if record.outcome == "skipped"]
    for slot, outcome in ended.items():
        if outcome == "succeeded" and not any(a.returned for a in by_slot.get(slot, ())):
            yield f"slot {slot} of {task.name} is recorded as succeeded, and no attempt returned"
    slots_of_key = Counter(attempts[0].key for attempts in by_slot.values())
    for slot, attempts in by_slot.items():
        name = f"slot {slot} of {task.name}"
        if any(record.first <= slot <= record.last for record in skipped):
            yield f"{name} is recorded as skipped, and {attempts[0].node} ran it"
        if len({a.key for a in attempts}) > 1 or slots_of_key[attempts[0].key] > 1:
            yield f"{name} does not have one key of its own"
        # Undoing replays a task without using an attempt, so only then may a number recur.
        if not task.undoes or ended.get(slot) == "succeeded":
            for number, count in Counter(a.number for a in attempts).items():
                if count > 1:
                    yield f"attempt {number} at {name} was started {count} times"


def _wrong_effects(history: History, stale: list[tuple[LedgerEntry, LedgerEntry]]) -> Iterator[str]:
    effects: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in history.ledger:
        if entry.step:
            effects[entry.run, entry.kind].append(entry.step)
    for (run, kind), steps in effects.items():
        for step, count in Counter(steps).items():
            if count > 1:
                yield f"the {kind} of step {step} of run {run} was committed {count} times"
    for write in history.writes:
        landed = write.step in effects.get((write.run, "write"), ())
        if write.outcome == "accepted" and write.step and not landed:
            yield f"step {write.step} of run {write.run} was acknowledged, and is not there"
    for task in history.tasks:
        by_slot = _attempts(history, task)
        for record in history.slots:
            if record.task == task.name and record.first in by_slot:
                run = by_slot[record.first][0].key
                done, undone = effects.get((run, "write"), []), effects.get((run, "undo"), [])
                if record.outcome == "succeeded":
                    right = set(task.steps) <= set(done) and not undone
                else:
                    right = not task.undoes or undone == done[::-1]
                if not right:
                    yield f"run {run} {record.outcome}, with steps {done} done and {undone} undone"
    if not stale:
        yield from _wrong_balances(history)


def _somebody_leads(history: History, terms: list[Belief]) -> Judgement:
    def judged(outcome: Outcome, detail: str) -> Judgement:
        return Judgement(6, "Somebody leads", outcome, (detail,))

    calm = max((fault.end for fault in history.faults), default=history.start)
    for term in terms:
        # A belief from before the calm may only be running out, unless it outlasts a TTL.
        if min(term.since, term.until) >= calm or term.until >= calm + history.ttl:
            return judged("held", f"{term.node} led after the last fault")
    if (waited := history.end - calm) >= PATIENCE * history.ttl:
        return judged("broke", f"nobody led in the {waited:.1f} s after the last fault")
    return judged("could not tell", f"the history ends only {waited:.1f} s after the last fault")


def _failovers(history: History, terms: list[Belief]) -> Iterator[float]:
    """From the fault that ended a term, or else from its last sighting, to the next term."""
    for old, new in pairwise(terms):
        causes = [
            fault.start
            for fault in history.faults
            if fault.node in (old.node, None)
            and old.since <= fault.start <= new.since
            and fault.end >= old.until - history.ttl
        ]
        yield max(0.0, new.since - max(causes, default=old.until))
