"""What `coordinator doctor` asks of Redis."""

from coordinator._errors import CoordinatorError
from coordinator.backend import Finding
from coordinator_backends.redis._connection import Connection


async def examine(connection: Connection) -> list[Finding]:
    try:
        lines = (await connection.command("INFO")).decode(errors="replace").splitlines()
    except CoordinatorError as error:
        return [Finding("settings", "warning", str(error), "run doctor as a user with +info")]
    info = {name: value for name, _, value in (line.partition(":") for line in lines)}
    findings = [
        Finding("server", "ok", f"Redis {info.get('redis_version')}, a primary"),
        _eviction(info),
        _persistence(info, await _fsync(connection)),
        _replication(info),
    ]
    if info.get("cluster_enabled") == "1":
        findings.append(
            Finding("cluster", "error", "Redis Cluster is not supported", "use a single primary")
        )
    return findings


async def _fsync(connection: Connection) -> str:
    try:
        return str((await connection.command("CONFIG", "GET", "appendfsync"))[1].decode())
    except (CoordinatorError, IndexError):
        return "unknown (CONFIG GET is not allowed)"


def _eviction(info: dict[str, str]) -> Finding:
    policy = info.get("maxmemory_policy", "unknown")
    advice = "set maxmemory-policy noeviction"
    if policy == "noeviction":
        return Finding("eviction", "ok", "maxmemory-policy is noeviction")
    if policy.startswith("volatile"):
        detail = f"maxmemory-policy is {policy}: an evicted lease ends its terms for no reason"
        return Finding("eviction", "warning", detail, advice)
    detail = (
        f"maxmemory-policy is {policy}: tickets, tokens and slots can be evicted "
        "(promises 1, 3 and 4)"
    )
    return Finding(
        "eviction", "warning" if info.get("maxmemory") == "0" else "error", detail, advice
    )


def _persistence(info: dict[str, str], fsync: str) -> Finding:
    if info.get("aof_enabled") != "1":
        problem = "appendonly is off: a restart"
    elif fsync != "always":
        problem = f"appendfsync is {fsync}: a power cut"
    else:
        return Finding("persistence", "ok", "every write is flushed to disk")
    return Finding(
        "persistence",
        "warning",
        f"{problem} can take back tickets, tokens and slots (promises 1, 3 and 4)",
        "set appendonly yes and appendfsync always",
    )


def _replication(info: dict[str, str]) -> Finding:
    if info.get("connected_slaves", "0") == "0":
        return Finding("replication", "ok", "no replica")
    return Finding(
        "replication",
        "warning",
        "replication is asynchronous: a promoted replica may lack the latest tickets, tokens and "
        "slots (promises 1, 3 and 4)",
        "fence every write; if two leaders must never overlap, use etcd or ZooKeeper",
    )
