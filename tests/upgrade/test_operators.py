"""A control that the released node would ignore is refused, and says so."""

from datetime import timedelta

import pytest

from coordinator import Conflict
from coordinator.admin import Admin
from tests.support import wait_for


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_controls_beside_a_released_node(old, new, service, store):
    released, ours = service(old), service(new)
    released.start("a", store, ["yearly", "hanging"], drain=0)
    released.lead("a")
    ours.start("b", store, ["yearly", "hanging"], drain=0)

    with Admin(store, timeout=30) as admin:

        def ready():
            (election,) = admin.status("billing").elections
            taken_up = [task.name for task in election.tasks if task.schedule]
            running = any(task.running for task in election.tasks)
            return len(taken_up) == 3 and running and election.candidates[1:] and election

        assert [each.outdated for each in wait_for(ready).candidates] == [True, False]
        earlier = admin.history("billing", task="hanging").runs[0].slot - timedelta(seconds=1)
        for control in (
            lambda: admin.cancel("billing", "hanging"),
            lambda: admin.trigger("billing", "hanging", slot=earlier),
            lambda: admin.pause("billing", duration="1h"),
            lambda: admin.cordon("a", force=True),
        ):
            with pytest.raises(Conflict, match="an earlier release runs on a and cannot honour"):
                control()
        status = admin.status()
        assert not (
            status.cordons or status.elections[0].paused or admin.history("billing").actions
        )

        # As a follower it stands in the way only of what it might have to honour later.
        admin.handover("billing", to="b")
        wait_for(lambda: admin.history("billing", node="b", outcomes=["running"]).runs)
        wait_for(ready)
        assert admin.cancel("billing", "hanging").runs[0].cancelled
        with pytest.raises(Conflict, match="the end of a pause"):
            admin.pause("billing", duration="1h")
        with pytest.raises(Conflict, match="the rerun of a slot"):
            admin.trigger("billing", "hanging", slot=earlier, timeout=2)

        # It reads what we have written.
        admin.pause("billing", reason="for the night")
        assert old.ask("status", "--url", store)["elections"][0]["paused"]
        assert "cancelled" in {
            r["error"] for r in old.ask("history", "billing", "--url", store)["runs"]
        }
