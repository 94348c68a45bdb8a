"""What `coordinator doctor` says of an etcd cluster."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any

from coordinator._errors import ConfigError, CoordinatorError, Unavailable
from coordinator._model import printable
from coordinator.backend import Finding
from coordinator_backends.etcd._cluster import Cluster
from coordinator_backends.etcd._connection import Compacted, Connection
from coordinator_backends.etcd._messages import MEMBERS, RANGE, STATUS

_ANSWER_LIMIT = 3.0
_MIB = 2**20
_DEFAULT_QUOTA = 2048 * _MIB
_LONG_HISTORY = 1_000_000
_COMPACT = "run etcd with --auto-compaction-retention=1h, or compact it on a schedule"


async def inspect(cluster: Cluster, root: bytes) -> list[Finding]:
    connections = cluster.connections()
    answers = await asyncio.gather(*(cluster.spawn(_status(each)) for each in connections))
    findings, statuses = [], {}
    for connection, answer in zip(connections, answers, strict=True):
        name = connection.link.name
        if isinstance(answer, CoordinatorError):
            advice = "bring that member back, or correct the URL"
            advice = "" if isinstance(answer, ConfigError) else advice
            findings.append(Finding("member", "warning", str(answer), advice))
        else:
            statuses[name] = answer
            role = "the Raft leader" if answer.leader == answer.header.member_id else "a follower"
            findings.append(Finding("member", "ok", f"{name} is {role}"))
    if len({status.header.cluster_id for status in statuses.values()}) > 1:
        detail = "the URL's endpoints belong to different clusters, and each could elect a leader"
        findings.append(Finding("cluster", "error", detail, "list the members of one cluster only"))
    findings += map(_version, sorted({status.version for status in statuses.values()}))
    if statuses:
        findings += [_alarms(list(statuses.values())), _quota(list(statuses.values()))]
    try:
        revision = (await cluster.call(RANGE, key=root)).header.revision
        findings += _quorum((await cluster.call(MEMBERS)).members, len(connections))
        findings.append(await _compaction(cluster, root, revision))
    except Unavailable as error:
        findings.append(Finding("quorum", "error", str(error), "bring back a majority of members"))
    return findings


async def _status(connection: Connection) -> Any:
    try:
        async with asyncio.timeout(_ANSWER_LIMIT):
            return await connection.call(STATUS, {})
    except TimeoutError:
        return Unavailable(f"etcd at {connection.link.name}: no answer")
    except CoordinatorError as error:
        return error
    finally:
        connection.close()


def _version(text: str) -> Finding:
    version = tuple(int(part) for part in re.findall(r"[0-9]+", text)[:3])
    name, upgrade = f"etcd {printable(text)}", "upgrade to 3.4.31, 3.5.13 or later"
    if version < (3, 4):
        return Finding("version", "error", f"{name} is too old for our watches", upgrade)
    if (3, 5) <= version < (3, 5, 3):
        return Finding("version", "error", f"{name} can lose writes in a crash", upgrade)
    if version < (3, 4, 31) or (3, 5) <= version < (3, 5, 13):
        detail = f"in {name} a stalled Raft leader can revoke live leases; only fences cover that"
        return Finding("version", "warning", detail, upgrade)
    return Finding("version", "ok", name)


def _alarms(statuses: list[Any]) -> Finding:
    if alarms := sorted({error.strip() for status in statuses for error in status.errors}):
        advice = "for NOSPACE, compact and defragment etcd, then run `etcdctl alarm disarm`"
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
    voters = sum(not member.is_learner for member in members)
    detail = f"a majority of {voters} voting {'member' if voters == 1 else 'members'} answers"
    if voters < 3:
        yield Finding("quorum", "warning", f"{detail}, but none can be lost", "run three members")
    else:
        yield Finding("quorum", "ok", detail)
    if endpoints == 1 and voters > 1:
        detail = f"the URL has one endpoint for {voters} members"
        yield Finding("endpoints", "warning", detail, "list them all, unless it is a load balancer")


async def _compaction(cluster: Cluster, key: bytes, revision: int) -> Finding:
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
