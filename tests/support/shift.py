"""Three `coordinator cron` nodes with one crontab, as an on-call shift finds them.

`backup` is daily, and fails with status 3 until `repair()`. `export` runs until it is stopped.
Neither comes due during a test, so trigger them.
"""

import signal
from datetime import UTC, datetime, timedelta

from coordinator.admin import Admin
from tests.support import wait_for
from tests.support.wrappers import Fleet

ELECTION = "nightly"
NODES = ("host-1", "host-2", "host-3")
HOSTILE = "\x1b[2J<script>alert(1)</script>"
"""Part of what the failing backup writes to standard error."""

_BACKUP = f"""
echo "$COORDINATOR_SCHEDULED_AT $COORDINATOR_RUN_KEY" >>backups
echo "dumping orders"
[ -e repaired ] || {{ echo "disk full {HOSTILE}" >&2; exit 3; }}
"""
_CRONTAB = """
# coordinator: name=backup
0 {hour} * * * cd {folder} && sh backup.sh
# coordinator: name=export
0 {hour} * * * cd {folder} && echo $$ >>exports && exec sleep 600
"""


class Shift:
    """Once entered, host-1 leads and has taken up both tasks, and the others wait in order."""

    def __init__(self, folder, url, ttl="30s"):
        self.url, self.fleet, self.admin, self._ttl = url, Fleet(folder), Admin(url), ttl
        earlier = datetime.now(UTC) - timedelta(hours=12)
        self.last_slot = earlier.replace(minute=0, second=0, microsecond=0)
        (folder / "backup.sh").write_text(_BACKUP)
        for node in NODES:
            self.crontab(node).write_text(_CRONTAB.format(hour=earlier.hour, folder=folder))

    def __enter__(self):
        try:
            for node in NODES:
                self.start(node)
                self.until(lambda election, node=node: node in _with_crontab(election))
            self.until(lambda election: [bool(task.next) for task in election.tasks] == [True] * 2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.fleet.close()

    def crontab(self, node):
        return self.fleet.folder / f"{node}.crontab"

    def start(self, node):
        store = "--url", self.url, "--ttl", self._ttl
        return self.fleet.start(node, "cron", ELECTION, self.crontab(node), *store, "--drain", "5m")

    def stop(self, node):
        self.fleet.processes[node].terminate()
        self.fleet.processes[node].wait(60)

    def reload(self, node):
        self.fleet.processes[node].send_signal(signal.SIGHUP)

    def repair(self):
        (self.fleet.folder / "repaired").touch()

    def until(self, condition):
        """Wait until `condition(status of the election)` is true, and return what it gave."""
        return wait_for(lambda: condition(self.admin.status(ELECTION).elections[0]), 90)

    def until_queue(self, *nodes):
        self.until(lambda election: tuple(each.node for each in election.candidates) == nodes)


def _with_crontab(election):
    return [each.node for each in election.candidates if each.crontab]
