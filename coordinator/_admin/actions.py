"""The log of what operators did, for `history`. Nothing is ever decided from it."""

import getpass
import json
import os
from typing import Any

from coordinator._admin.reports import time_of
from coordinator._admin.results import ActionKind, ActionRecord
from coordinator._errors import ConfigError
from coordinator._model import to_datetime
from coordinator._store import keys
from coordinator._store.client import Client

MAX_ACTIONS, MAX_LOG_BYTES = 200, 128 * 1024
MAX_REASON, MAX_BY = 500, 200


class Action:
    """One entry. It is written once the change is in the store, so a refusal leaves no trace."""

    def __init__(
        self,
        client: Client,
        election: str | None,
        kind: ActionKind,
        by: str | None,
        reason: str | None,
    ) -> None:
        """Without an election, it concerns them all."""
        self._client, self._key = client, keys.actions(election)
        self.who = {
            "by": _checked("by", by, MAX_BY) or _whoever_runs_this(),
            "reason": _checked("reason", reason, MAX_REASON),
        }
        self._entry: dict[str, object] = {"id": client.runtime.new_id(), "action": kind, **self.who}
        self._noted = False

    async def note(self, **details: object) -> None:
        """Write the entry. Calling it again adds to the same one."""
        self._entry |= {name: value for name, value in details.items() if value is not None}
        entry, self._noted = {"at": self._client.wall_ms(), **self._entry}, True

        def add(log: Any) -> Any:
            entries = {each["id"]: each for each in log.get("actions", [])}
            stored = entries.get(entry["id"], {})
            if entry.keys() <= stored.keys():
                return log
            entries[entry["id"]] = entry | stored
            kept = [*entries.values()][-MAX_ACTIONS:]
            while len(json.dumps(kept)) > MAX_LOG_BYTES:
                del kept[0]
            return {**log, "actions": kept}

        await self._client.records.edit(self._key, add)

    async def withdraw(self) -> None:
        if self._noted:
            await self._client.store.within(self.note(withdrawn=True), self._client.store.patience)


def _checked(what: str, text: str | None, limit: int) -> str | None:
    if text is not None and not (isinstance(text, str) and len(text) <= limit):
        raise ConfigError(f"bad {what} {text!r:.60}: give text of at most {limit} characters")
    return (text or "").strip() or None


def _whoever_runs_this() -> str:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        user = f"uid {os.getuid()}"
    return f"{user}@{os.uname().nodename}"[:MAX_BY]


async def actions_of(client: Client, election: str) -> list[ActionRecord]:
    """Those on the election and those on nodes, oldest first."""
    logs = [await client.records.get(keys.actions(each)) for each in (election, None)]
    entries = [entry for log in logs for entry in log.body.get("actions", [])]
    return [
        ActionRecord(
            action=entry["action"],
            at=to_datetime(entry["at"]),
            by=entry["by"],
            reason=entry["reason"],
            task=entry.get("task"),
            node=entry.get("node"),
            slot=time_of(entry.get("slot")),
            ends=time_of(entry.get("ends")),
            withdrawn=entry.get("withdrawn", False),
        )
        for entry in sorted(entries, key=lambda entry: entry["at"])
    ]
