"""A new node stores its commands, its crontab's version and output. The release must not mind."""

import signal
import sys

from tests.support import wait_for
from tests.support.wrappers import outputs, stored


def test_the_release_stands_beside_a_new_crontab_and_reads_its_records(old, new, fleet, tmp_path):
    def refused():
        docs = stored(url, lambda client: client.records.read("definitions/night"))
        return len(docs) == 2 and any(doc.body.get("crontab", {}).get("refused") for doc in docs)

    url = f"sqlite:///{tmp_path}/store.db"
    (tmp_path / "jobs").write_text("# coordinator: name=job\n@reboot echo why; false\n")
    for release in (new, old):
        command = [sys.executable, "-P", "-m", "coordinator", "cron", "night", "jobs", "--url", url]
        fleet.spawn(release.name, *command, "--ttl=60", env=release.env)
        fleet.logged(release.name, "joined")
    fleet.logged("new", "run ended")
    (tmp_path / "jobs").write_text("broken")
    fleet.processes["new"].send_signal(signal.SIGHUP)
    wait_for(refused)
    assert outputs(url, "night", "job")[0].stdout == "why\n"
    for release in (old, new):
        [task] = release.ask("status", "night", "--url", url)["elections"][0]["tasks"]
        assert (task["name"], task["differs"], task["last"]["outcome"]) == ("job", False, "failed")
