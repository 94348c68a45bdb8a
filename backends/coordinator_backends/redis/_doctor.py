"""What `coordinator doctor` asks of Redis."""

from coordinator import CoordinatorError
from coordinator.backend import Finding
from coordinator_backends.redis._connection import Connection


async def examine(connection: Connection) -> list[Finding]:
    return [*await _settings(connection), *await _unasked_sentinels(connection)]


async def _unasked_sentinels(connection: Connection) -> list[Finding]:
    """Each Sentinel subscribes to this channel on every server that it monitors."""
    try:
        _, watching = await connection.command("PUBSUB", "NUMSUB", "__sentinel__:hello")
    except CoordinatorError:
        return []
    if connection.named or not watching:
        return []
    detail = "Sentinels monitor this server, but are not asked: a deposed primary may be believed"
    advice = "list the Sentinels in the URL instead, and add ?sentinel=NAME"
    return [Finding("sentinel", "warning", detail, advice)]


async def _settings(connection: Connection) -> list[Finding]:
    try:
        lines = (await connection.command("INFO")).decode(errors="replace").splitlines()
    except CoordinatorError as error:
        return [Finding("settings", "warning", str(error), "run doctor as a user with +info")]
    info = {name: value for name, _, value in (line.partition(":") for line in lines)}
    # Valkey also gives a redis_version: the one that it was forked from.
    product = "Valkey" if "valkey_version" in info else "Redis"
    version = info.get(f"{product.lower()}_version")
    findings = [
        Finding("server", "ok", f"{product} {version}, a primary"),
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
