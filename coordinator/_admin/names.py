"""Refusing a name that the store has never heard of, since it is nearly always a typo."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches

from coordinator._admin.reports import definitions_of, election_names, ledgers_of, queue_of
from coordinator._errors import ConfigError
from coordinator._model import check_election, check_name, some
from coordinator._store import keys
from coordinator._store.client import Client


async def require(client: Client, election: str, task: str | None = None) -> None:
    check_election(election)
    if task is None and (await client.records.get(keys.terms(election))).record:
        return
    if task is not None and _is_name(task) and await ledgers_of(client, election, task):
        return
    queue, published = await queue_of(client, election), await definitions_of(client, election)
    tasks = {name for t in queue if t.lease in published for name in published[t.lease].tasks}
    tasks.update(await ledgers_of(client, election))
    blocked = (await client.records.get(keys.control(election))).body.get("blocked")
    if not (queue or tasks or blocked) and election not in (known := await election_names(client)):
        raise ConfigError(
            f"{client.store.where} has no election {election!r}; {offer(election, known)}"
        )
    if task is not None and task not in tasks:
        raise ConfigError(
            f"election {election!r} has no task {task!r:.200}; {offer(str(task), tasks)}"
        )


def _is_name(task: str) -> bool:
    """Other text must not become part of a key."""
    with suppress(ConfigError):
        return bool(check_name(task, "task"))
    return False


def offer(given: str, names: Iterable[str]) -> str:
    known = sorted(names)
    return f"it has {nearest_first(given, known)}" if known else "it has none yet"


def nearest_first(given: str, names: list[str]) -> str:
    lowered = {name.lower(): name for name in names}
    near = [lowered[each] for each in get_close_matches(given[:300].lower(), lowered, n=5)]
    listed = some([*near, *(name for name in names if name not in near)])
    return f"{listed}. Did you mean {near[0]!r}?" if near else listed
