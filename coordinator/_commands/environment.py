"""What a command is told of its term and its run, and whom a crontab's entry runs as."""

import os
import pwd
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from coordinator._commands.crontab import CrontabEntry
from coordinator._errors import ConfigError
from coordinator._model import Stamp
from coordinator._watchdog import Launch

_SHARED_WITH_OTHER_USERS = ("PATH", "LANG", "LC_ALL", "TZ")


def of_term(stamp: Stamp) -> dict[str, str]:
    return {
        "COORDINATOR_NAMESPACE": stamp.namespace,
        "COORDINATOR_ELECTION": stamp.election,
        "COORDINATOR_TOKEN": str(stamp.token),
        "COORDINATOR_TERM": stamp.term,
    }


def of_run(stamp: Stamp, key: str, scheduled_at: datetime) -> dict[str, str]:
    return {
        **of_term(stamp),
        "COORDINATOR_RUN_KEY": key,
        "COORDINATOR_SCHEDULED_AT": scheduled_at.isoformat(),
    }


def of_failure(ended: Mapping[str, Any]) -> dict[str, str]:
    """For a failure hook, from the event "run ended". It gets no token: it may outlast the term."""
    return {
        "COORDINATOR_ELECTION": ended["election"],
        "COORDINATOR_TASK": ended["task"],
        "COORDINATOR_RUN_KEY": ended["run"],
        "COORDINATOR_ATTEMPT": str(ended["attempt"]),
        "COORDINATOR_OUTCOME": ended["outcome"],
        "COORDINATOR_ERROR": ended["error"] or "",
    }


def account(user: str | None) -> pwd.struct_passwd | None:
    """The stated user's account, or else ours if we have one. It may ask a directory server."""
    if user is None:
        try:
            return pwd.getpwuid(os.geteuid())
        except KeyError:
            return None
    try:
        found = pwd.getpwnam(user)
    except KeyError:
        raise ConfigError(
            f"there is no user {user!r:.80} on this host: create it, or correct the user column"
        ) from None
    if os.geteuid() not in (0, found.pw_uid):
        raise ConfigError(
            f"cannot run as {user!r}: only root can run commands as another user. "
            "Start this as root, or as that user"
        )
    return found


def launch_of(entry: CrontabEntry, command: str, told: dict[str, str]) -> Launch:
    """Looks the user up afresh, so an account that was removed is refused from then on."""
    owner = account(entry.user)
    identity = None
    env = dict(os.environ)
    if owner and owner.pw_uid != os.geteuid():
        identity = (owner.pw_uid, owner.pw_gid, os.getgrouplist(owner.pw_name, owner.pw_gid))
        # Our environment may hold the store's password, which is no business of another user.
        env = {name: env[name] for name in _SHARED_WITH_OTHER_USERS if name in env}
    env = {"PATH": "/usr/bin:/bin", "HOME": owner.pw_dir if owner else "/", **env}
    env |= {"SHELL": "/bin/sh", **entry.variables, **told}
    if owner:
        env |= {"LOGNAME": owner.pw_name, "USER": owner.pw_name}
    home = env["HOME"] if os.path.isdir(env["HOME"]) else "/"
    return Launch([env["SHELL"] or "/bin/sh", "-c", command], env, home, identity)
