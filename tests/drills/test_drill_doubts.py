"""A drill that did not go as planned never passes."""

from coordinator._drills import harness, local
from coordinator._drills.bank_drill import BankDrill
from coordinator._drills.checker import check
from coordinator._drills.local import LocalDeployment
from coordinator._drills.plan import Plan, run_drill
from coordinator._drills.scenarios import SCENARIOS


def judge(deployment, backend, name):
    scenario = SCENARIOS[name]
    return check(run_drill(Plan(scenario, ttl=2), deployment(backend, None, scenario.needs), print))


def test_a_fault_that_does_not_take_effect():
    class FastNetwork(LocalDeployment):
        def delay(self, node, seconds):
            pass

    verdict = judge(FastNetwork, "redis", "slow-network")
    assert verdict.outcome == "could not tell"
    assert "did not take effect" in verdict.doubts[0]


def test_a_candidate_that_does_not_come_back():
    class NoRestart(LocalDeployment):
        def launch(self, node, ttl, fenced):
            if node not in self._processes:
                super().launch(node, ttl, fenced)

    verdict = judge(NoRestart, "sqlite", "crash")
    assert {promise.outcome for promise in verdict.promises} == {"held"}
    assert verdict.outcome == "could not tell"
    assert "exited by itself" in verdict.doubts[0]


def test_a_crash_whose_transfer_nobody_finishes(monkeypatch):
    one_attempt = (
        "import functools, runpy, coordinator as c\n"
        "c.Election.task = functools.partialmethod(c.Election.task, attempts=1)\n"
        "runpy.run_module('coordinator._drills.bank_service', run_name='__main__')"
    )
    monkeypatch.setattr(local, "CANDIDATE", ("-c", one_attempt))
    rerun = BankDrill.rerun

    def impatient(d, waiting):
        d.successor(waiting.token)
        with monkeypatch.context() as patch:
            patch.setattr(harness, "_SLACK", 1 - harness.PATIENCE * d.ttl)
            rerun(d, waiting)

    monkeypatch.setattr(BankDrill, "rerun", impatient)
    verdict = judge(LocalDeployment, "sqlite", "crash")
    assert verdict.outcome == "could not tell"
    assert "to finish" in verdict.doubts[0]
