"""What `coordinator doctor` says of an ensemble."""

import asyncio
import re

from kazoo.protocol.serialization import GetACL, GetData
from kazoo.security import Permissions

from coordinator import Unavailable
from coordinator.backend import Endpoint, Finding, printable
from coordinator_backends._tls import Tls
from coordinator_backends.zookeeper._connection import Connection
from coordinator_backends.zookeeper._ensemble import Ensemble
from coordinator_backends.zookeeper._ticket_nodes import CURATOR, TicketNodes, running_out

_PATIENCE = 2.0


async def examine(ensemble: Ensemble, tickets: TicketNodes) -> list[Finding]:
    tls = ensemble.settings.tls
    findings = list(await asyncio.gather(*(_member(each, tls) for each in ensemble.endpoints)))
    try:
        conn = await ensemble.connection()
        await conn.confirm()
        findings.append(Finding("quorum", "ok", f"a write through {conn.endpoint} was agreed"))
        findings.append(await _size(conn, len(ensemble.endpoints)))
        findings += await _timing(conn, await ensemble.tick(conn), tls)
        findings += await _access(conn, ensemble)
        findings += _queues(await tickets.listing(conn))
    except Unavailable as error:
        advice = "bring a majority of the members back, and check that they reach each other"
        findings.append(Finding("quorum", "error", str(error), advice))
    return findings


async def _say(word: bytes, endpoint: Endpoint, tls: Tls | None) -> dict[str, str] | None:
    """The answer to a four-letter word, by field, or None if none came."""
    context = await asyncio.to_thread(tls.context) if tls else None
    try:
        async with asyncio.timeout(_PATIENCE):
            reader, writer = await asyncio.open_connection(
                endpoint.host, endpoint.port, ssl=context
            )
            try:
                writer.write(word)
                text = (await reader.read()).decode(errors="replace")
            finally:
                writer.transport.abort()
    except OSError:
        return None
    return {"": text} | dict(re.findall(r"(?m)^([\w ]+)[:=] ?(.*)$", text)) if text else None


async def _member(endpoint: Endpoint, tls: Tls | None) -> Finding:
    check, answer = f"member {endpoint}", await _say(b"srvr", endpoint, tls)
    if answer is None:
        return Finding(check, "warning", "it does not answer", "start it, or correct the URL")
    if "whitelist" in answer[""]:
        return Finding(check, "ok", "it answers, but srvr is not in 4lw.commands.whitelist")
    mode = answer.get("Mode", "read-only")
    if mode == "read-only":
        advice = "check that it reaches the other members, and read its log"
        return Finding(check, "warning", "it runs, but is not part of a quorum", advice)
    version = re.split("[-,]", answer.get("Zookeeper version", "?"))[0]
    return Finding(check, "ok", printable(f"{mode}, version {version}"))


async def _size(conn: Connection, listed: int) -> Finding:
    if conn.standalone:
        advice = "run three members in production: nobody leads while this one is down"
        return Finding("members", "warning", "the server is standalone", advice)
    (config,) = await conn.ask([GetData("/zookeeper/config", None)])
    voters = (config[0] or b"").count(b":participant") if config else 0
    if not voters:
        advice = "use Apache ZooKeeper: renewals are timed for it, and no other server is tested"
        return Finding("members", "warning", "/zookeeper/config lists no members", advice)
    detail = f"{voters} vote, and the URL names {listed}"
    if listed < min(voters, 3):
        return Finding("members", "warning", detail, "name each member, so that one can be lost")
    if voters < 3:
        return Finding("members", "warning", detail, "run three, so that one can be lost")
    return Finding("members", "ok", detail)


async def _timing(conn: Connection, tick: float, tls: Tls | None) -> list[Finding]:
    config = await _say(b"conf", conn.endpoint, tls) or {}
    if "tickTime" not in config:
        detail = f"the shortest TTL is {2 * tick:g}s; conf is not whitelisted, so no more is known"
        return [Finding("timeouts", "ok", detail)]
    tick, shortest, longest = (
        int(config[name]) / 1000 for name in ("tickTime", "minSessionTimeout", "maxSessionTimeout")
    )
    detail = f"TTLs from {shortest:g}s to {longest:g}s are granted, and the tick is {tick:g}s"
    if conn.standalone:
        return [Finding("timeouts", "ok", detail)]
    if shortest < 2 * tick:
        advice = "set minSessionTimeout to two ticks or more: renewals are timed by it"
        return [Finding("timeouts", "error", detail, advice)]
    if limit := tick * int(config.get("syncLimit", 0)):
        detail += f"; riding out a frozen ensemble leader takes a TTL of about {2 * limit + 4:g}s"
    return [Finding("timeouts", "ok", detail)]


async def _access(conn: Connection, ensemble: Ensemble) -> list[Finding]:
    settings = ensemble.settings
    if not settings.address.user:
        return []
    findings = []
    if not settings.tls:
        advice = "use the server's secureClientPort, and tls=true or ca= in the URL"
        findings.append(Finding("login", "warning", "the password is sent in plain text", advice))
    paths = [settings.root + folder for folder in ("", "/elections", "/records")]
    answers = zip(paths, await conn.ask([GetACL(path) for path in paths]), strict=True)
    exposed = [
        path
        for path, answer in answers
        if answer and any(a.id.scheme == "world" and a.perms & ~Permissions.READ for a in answer[0])
    ]
    if exposed:
        detail = f"anybody may change {', '.join(exposed)}, and so delete what is under it"
        advice = f"in zkCli.sh, logged in as this user: setAcl -R {settings.root} auth::cdrwa"
        return [*findings, Finding("acl", "warning", detail, advice)]
    return [*findings, Finding("acl", "ok", f"strangers cannot change {settings.root}")]


def _queues(listing: dict[str, list[str]]) -> list[Finding]:
    findings = []
    for election, order in listing.items():
        check = f"election {printable(election)}"
        if len({CURATOR in name for name in order}) > 1:
            detail = "it mixes kazoo's and Curator's layouts, and those two ignore each other"
            advice = "give every candidate the layout of the one other program in the election"
            findings.append(Finding(check, "warning", detail, advice))
        if running_out(order):
            detail = "its sequence numbers are running out, which kazoo and Curator do not survive"
            advice = "stop the other programs' candidates, and delete the election's znode"
            findings.append(Finding(check, "warning", detail, advice))
    return findings
