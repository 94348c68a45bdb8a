"""The checks that are the same on every store. Each back end adds its own, through `inspect`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from coordinator._admin.attention import obstacles
from coordinator._admin.reports import each_election, election_names, queue_of
from coordinator._admin.status import read_status
from coordinator._election.tickets import TicketInfo
from coordinator._errors import CoordinatorError
from coordinator._model import some
from coordinator._store import keys
from coordinator._store.client import Client
from coordinator.backend import Finding, Join, Lease, Ticket

MAX_SKEW = 1.0
POLL = 0.02
SCRATCH = "doctor"
SCRATCH_ELECTION = f"doctor@0{keys.MEMBERS}"
"""No user can name it, and `status` does not list it."""


@dataclass(frozen=True, slots=True)
class Answer:
    """From a running coordinator. Its clock is between `least` and `most` seconds ahead of ours."""

    node: str
    least: float
    most: float
    asked: float
    granted: float


async def examine(client: Client, election: str | None, limit: float) -> list[Finding]:
    """Each check is given `limit` seconds, and one that fails does not hide the others."""
    store = client.store
    # `inspect` ends before a lease is taken, which on ZooKeeper would replace its session.
    findings, settings = await asyncio.gather(
        _checked("reachability", store.within(_reach(client), limit)),
        _checked("settings", store.attempt(store.backend.inspect(), 3 * limit)),
    )
    if findings[0].level == "ok":
        findings += await _checked("write", _write(client, limit))
        findings += await _checked("candidates", _candidates(client, election, limit))
    return findings + settings


async def _checked(check: str, work: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await work
    except CoordinatorError as error:
        advice = "see to any other error first; check the URL, the network and this login's rights"
        return [Finding(check, "error", str(error), advice)]


async def _reach(client: Client) -> list[Finding]:
    await client.records.get(keys.PROBE)
    return [Finding("reachability", "ok", f"{client.store.where} answers")]


async def _write(client: Client, limit: float) -> list[Finding]:
    """Do all that a leader does: take a lease, renew it, join, and write under the ticket."""
    store, now = client.store, client.runtime.now
    lease = await store.attempt(store.backend.grant(client.ttl), limit)
    try:
        sent = now()
        await store.attempt(store.backend.renew(lease), limit)
        renewal = now() - sent
        ticket = await store.join((lease, Join(SCRATCH_ELECTION, TicketInfo(client.node).encode())))
        key = f"{SCRATCH}/write"
        await store.within(client.records.edit(key, lambda _: {"by": client.node}, ticket), limit)
        await store.within(client.records.edit(key, lambda _: None), limit)
    finally:
        with suppress(CoordinatorError):
            await store.attempt(store.backend.revoke(lease))
    wrote = Finding("write", "ok", "took a lease and a ticket, and wrote and deleted a record")
    return [wrote, *_judge_lease(client.ttl, lease, renewal)]


def _judge_lease(asked: float, lease: Lease, renewal: float) -> Iterator[Finding]:
    detail = f"asked for {asked:g}s and was granted {lease.ttl:g}s"
    if abs(lease.ttl - asked) > 0.01:
        advice = (
            f"failover takes the granted time: ask for {lease.ttl:g}s, or change the store's limits"
        )
        yield Finding("ttl", "warning", detail, advice)
    else:
        yield Finding("ttl", "ok", detail)
    detail = f"a renewal took {renewal * 1000:.0f} ms"
    if renewal > lease.ttl / 4:
        yield Finding("latency", "warning", detail, "raise the TTL, or the lease will lapse often")
    else:
        yield Finding("latency", "ok", detail)


async def _candidates(client: Client, election: str | None, limit: float) -> list[Finding]:
    names = [election] if election else await client.store.within(election_names(client), limit)
    queues = dict(zip(names, await each_election(client, names, queue_of, limit), strict=True))
    statuses = [each.status for each in await each_election(client, names, read_status, limit)]
    # Candidates that a fence refuses come and go, so their number says nothing.
    findings = list(_judge_queues({s.name: queues[s.name] for s in statuses if not s.blocked}))
    for concern in (concern for status in statuses for concern in obstacles(status)):
        check = "fences" if concern.kind == "blocked" else "tasks"
        findings.append(Finding(check, "error", concern.detail, concern.advice))
    tickets = [ticket for queue in queues.values() for ticket in queue]
    answers, silent = await client.store.within(probe(client, tickets, limit / 2), 2 * limit)
    if silent:
        advice = "see whether it is frozen, cut off or has just died; run one doctor at a time"
        findings.append(Finding("answers", "warning", f"none from {some(silent)}", advice))
    return [*findings, *_judge_answers(answers)]


def _judge_queues(queues: dict[str, list[Ticket]]) -> Iterator[Finding]:
    total = sum(map(len, queues.values()))
    yield Finding("candidates", "ok", f"{total:,} in {len(queues):,} election(s)")
    if empty := [name for name, queue in queues.items() if not queue]:
        advice = "start its candidates, unless it is no longer used, or only by `coordinator once`"
        yield Finding("candidates", "warning", f"nobody stands in {some(empty)}", advice)
    if lone := [name for name, queue in queues.items() if len(queue) == 1]:
        advice = "start another on a second host, or nobody can take over"
        yield Finding("candidates", "warning", f"only one stands in {some(lone)}", advice)
    counts = Counter((name, TicketInfo.of(t).node) for name, queue in queues.items() for t in queue)
    if shared := sorted({node for (_, node), count in counts.items() if count > 1}):
        advice = "give each its own --node, or `handover --to` cannot tell them apart"
        yield Finding("candidates", "warning", f"several are called {some(shared)}", advice)


async def probe(
    client: Client, tickets: list[Ticket], patience: float
) -> tuple[list[Answer], list[str]]:
    """Ask the owners of these tickets for their clocks. Returns the answers, and who gave none."""
    infos = {ticket.lease: TicketInfo.of(ticket) for ticket in tickets}
    if not (leases := {lease: info.node for lease, info in infos.items() if not info.foreign}):
        return [], []
    records, runtime = client.records, client.runtime
    request = {"id": runtime.new_id()}
    answers: dict[str, Answer] = {}
    sent, deadline = runtime.wall(), runtime.now() + patience
    await records.edit(keys.PROBE, lambda _: request)
    while len(answers) < len(leases) and runtime.now() < deadline:
        await asyncio.sleep(POLL)
        for doc in await records.read(keys.PROBE_REPLIES):
            lease, reply = doc.key.rpartition("/")[2], doc.body
            if lease in leases and lease not in answers and reply["id"] == request["id"]:
                # Its clock was read after we sent the request, and before we saw the reply.
                least, most = (reply["clock"] / 1000 - ours for ours in (runtime.wall(), sent))
                answers[lease] = Answer(reply["node"], least, most, reply["asked"], reply["ttl"])
    # If another doctor has asked since, the clearing up is left to that one.
    if not (await records.edit(keys.PROBE, lambda old: None if old in (request, {}) else old)).body:
        replies = await records.read(keys.PROBE_REPLIES)
        await asyncio.gather(*(records.edit(doc.key, lambda _: None) for doc in replies))
    return [*answers.values()], [node for lease, node in leases.items() if lease not in answers]


def _judge_answers(answers: list[Answer]) -> Iterator[Finding]:
    if not answers:
        return
    clocks = [*answers, Answer("this host", 0, 0, 0, 0)]
    fast, slow = max(clocks, key=lambda c: c.least), min(clocks, key=lambda c: c.most)
    if (skew := fast.least - slow.most) > MAX_SKEW:
        detail = f"the clock of {fast.node} is at least {skew:.1f}s ahead of that of {slow.node}"
        advice = "run NTP on every host: skew makes slots early or late, though never two leaders"
        yield Finding("clocks", "warning", detail, advice)
    else:
        bound = max(c.most for c in clocks) - min(c.least for c in clocks)
        yield Finding("clocks", "ok", f"{len(answers)} node(s) and this host, within {bound:.2f}s")
    if other := [a for a in answers if abs(a.asked - a.granted) > 0.01]:
        detail = some([f"{a.node} asked for {a.asked:g}s and has {a.granted:g}s" for a in other])
        advice = "ask for what is granted, or change the store's limits"
        yield Finding("ttl", "warning", detail, advice)
