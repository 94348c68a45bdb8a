"""What `coordinator doctor` says of an etcd cluster."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from coordinator import ConfigError, CoordinatorError, Unavailable
from coordinator.backend import Finding, printable
from coordinator_backends.etcd._connection import MAKE_ROOM, Compacted, Connection, Denied, Learner
from coordinator_backends.etcd._members import Members
from coordinator_backends.etcd._messages import MEMBERS, RANGE, STATUS

_ANSWER_LIMIT = 3.0
_MIB = 2**20
_DEFAULT_QUOTA = 2048 * _MIB
_LONG_HISTORY = 1_000_000
_COMPACT = "run etcd with --auto-compaction-retention=1h, or compact it on a schedule"
_UPGRADE = "upgrade to 3.4.42, 3.5.28, 3.6.9 or a later release of its series"
# Each bug, with the first release of each series that is free of it. Later series never had it.
_BUGS = {
    "a stalled Raft leader can revoke live leases": [(3, 4, 31), (3, 5, 13)],
    "the renewal of a revoked lease can succeed": [(3, 4, 38), (3, 5, 23), (3, 6, 5)],
    "a member that was paused can give stale reads": [(3, 4, 42), (3, 5, 28), (3, 6, 9)],
}


@dataclass(frozen=True, slots=True)
class _Answer:
    finding: Finding
    header: Any = None
    """Missing if the member did not answer."""
    status: Any = None
    """Missing too if it keeps its status from this user."""


async def examine(cluster: Members, root: bytes) -> list[Finding]:
    connections = cluster.connections()
    members = await asyncio.gather(*(cluster.spawn(_member(cluster, c)) for c in connections))
    findings = [member.finding for member in members]
    clusters = {member.header.cluster_id for member in members if member.header}
    if len(clusters) > 1:
        detail = "the URL's endpoints belong to different clusters, and each could elect a leader"
        findings.append(Finding("cluster", "error", detail, "list the members of one cluster only"))
    if statuses := [member.status for member in members if member.status]:
        findings += map(_version, sorted({status.version for status in statuses}))
        findings += [_alarms(statuses), _quota(statuses)]
    elif clusters:
        findings += map(_hidden, ("version", "alarms", "quota"))
    try:
        revision = (await cluster.call(RANGE, key=root)).header.revision
        try:
            findings += _quorum((await cluster.call(MEMBERS)).members, len(connections))
        except Denied:
            findings += [Finding("quorum", "ok", "a majority answers"), _hidden("members")]
        findings.append(await _compaction(cluster, root, revision))
    except Unavailable as error:
        findings.append(Finding("quorum", "error", str(error), "bring back a majority of members"))
    return findings


async def _member(cluster: Members, connection: Connection) -> _Answer:
    name, bring_back = connection.name, "bring that member back, or correct the URL"
    learner = Finding(
        "member",
        "warning",
        f"{name} is a learner, which has no vote and serves no clients",
        "run `etcdctl member promote`, or take it out of the URL",
    )
    try:
        async with asyncio.timeout(_ANSWER_LIMIT):
            try:
                status = await connection.call(STATUS, {})
            except Denied:
                header = await cluster.probe(connection)
                return _Answer(Finding("member", "ok", f"{name} answers"), header)
    except TimeoutError:
        return _Answer(Finding("member", "warning", f"etcd at {name}: no answer", bring_back))
    except Learner:
        return _Answer(learner)
    except CoordinatorError as error:
        advice = "" if isinstance(error, ConfigError) else bring_back
        return _Answer(Finding("member", "warning", str(error), advice))
    finally:
        connection.close()
    role = "the Raft leader" if status.leader == status.header.member_id else "a follower"
    finding = learner if status.is_learner else Finding("member", "ok", f"{name} is {role}")
    return _Answer(finding, status.header, status)


def _hidden(check: str) -> Finding:
    detail = "not checked, as this etcd shows it only to the root role"
    return Finding(check, "warning", detail, "run doctor as a root user; nodes do not need one")


def _version(text: str) -> Finding:
    version = tuple(int(part) for part in re.findall(r"[0-9]+", text)[:3])
    name = f"etcd {printable(text)}"
    if version < (3, 4):
        return Finding("version", "error", f"{name} is too old for our watches", _UPGRADE)
    if (3, 5) <= version < (3, 5, 3):
        return Finding("version", "error", f"{name} can lose writes in a crash", _UPGRADE)
    if bugs := [bug for bug, fixes in _BUGS.items() if any(f[:2] <= version < f for f in fixes)]:
        detail = f"in {name} {'; '.join(bugs)}; only fences cover that"
        return Finding("version", "warning", detail, _UPGRADE)
    return Finding("version", "ok", name)


def _alarms(statuses: list[Any]) -> Finding:
    if alarms := sorted({error.strip() for status in statuses for error in status.errors}):
        advice = f"for NOSPACE, {MAKE_ROOM}"
        return Finding("alarms", "error", printable("; ".join(alarms)), advice)
    return Finding("alarms", "ok", "none is raised")


def _quota(statuses: list[Any]) -> Finding:
    fullest = max(statuses, key=lambda status: status.db_size)
    quota = fullest.quota if fullest.quota > 0 else _DEFAULT_QUOTA
    detail = f"the database takes {fullest.db_size / _MIB:,.1f} of {quota / _MIB:,.0f} MiB"
    if fullest.quota <= 0:
        detail += " (the default quota; this version does not tell its own)"
    if fullest.db_size < 0.8 * quota:
        return Finding("quota", "ok", detail)
    advice = (
        "compact and defragment etcd, or raise --quota-backend-bytes: when full it grants no lease"
    )
    return Finding("quota", "warning", detail, advice)


def _quorum(members: Any, endpoints: int) -> Iterator[Finding]:
    # A gRPC proxy lists itself in place of the members, with no id.
    if not any(member.id for member in members):
        yield Finding("quorum", "ok", "a majority answers, through a proxy that hides the members")
        return
    voters = sum(not member.is_learner for member in members)
    detail = f"a majority of {voters} voting {'member' if voters == 1 else 'members'} answers"
    if voters < 3:
        yield Finding("quorum", "warning", f"{detail}, but none can be lost", "run three members")
    else:
        yield Finding("quorum", "ok", detail)
    if endpoints == 1 and voters > 1:
        detail = f"the URL has one endpoint for {voters} members"
        yield Finding("endpoints", "warning", detail, "list them all, unless it is a load balancer")


async def _compaction(cluster: Members, key: bytes, revision: int) -> Finding:
    """etcd does not tell its settings, so look for the oldest revision that can still be read."""
    oldest, readable = 1, revision
    while oldest < readable:
        middle = (oldest + readable) // 2
        try:
            await cluster.call(RANGE, key=key, revision=middle)
            readable = middle
        except Compacted:
            oldest = middle + 1
    if oldest == 1:
        detail = f"history has never been compacted (revision {revision:,}), and fills the quota"
        return Finding("compaction", "warning", detail + " in time", _COMPACT)
    detail = f"history is compacted, and {revision - oldest + 1:,} revisions are kept"
    if revision - oldest > _LONG_HISTORY:
        return Finding("compaction", "warning", detail, "compact it more often")
    return Finding("compaction", "ok", detail)
