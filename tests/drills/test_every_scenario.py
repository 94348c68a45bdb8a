"""Every scenario on a user's own command. It takes minutes, so `make service-drills` runs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator._drills.scenarios import SCENARIOS
from tests.drills.conftest import COMMAND

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1800)]

HERE = Path(__file__).parent
PAYROLL = [sys.executable, str(HERE / "payroll.py")]
SHOP, DJANGO = HERE.parents[1] / "examples" / "django_shop", [sys.executable, "-m", "django"]
STORES = {"store-member-loss": "etcd", "quorum-loss": "etcd"}


@pytest.fixture
def payroll(drill, environment, database):
    environment["DATABASE_URL"] = database
    options = ["--election", "payroll", "--resource", "DATABASE_URL", "--ttl", "2s"]
    options += ["--check", " ".join([*PAYROLL, "check"])]
    return lambda *more: drill(*more, *options, "--", *PAYROLL)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_sound_service_passes(payroll, scenario):
    result = payroll(scenario, "--backend", STORES.get(scenario, "redis"))
    assert [each["number"] for each in result["promises"] if each["outcome"] == "held"] == [
        1,
        3,
        4,
        6,
    ]
    assert result["checks"][-1]["when"] == "at the end"


@pytest.fixture(params=["postgresql", "mysql"])
def sweep_shop(drill, environment, request):
    url = request.getfixturevalue(
        {"postgresql": "database", "mysql": "mysql_database"}[request.param]
    )
    environment.update(
        DATABASE_URL=url, PYTHONPATH=str(SHOP), DJANGO_SETTINGS_MODULE="shop.settings"
    )
    for step in (["migrate"], ["loaddata", "customers"]):
        subprocess.run([*DJANGO, *step], env=environment, check=True)
    options = ["--election", "billing", "--resource", "DATABASE_URL", "--ttl", "2s"]
    options += ["--check", " ".join([*DJANGO, "audit"]), "--max-freezes", "200"]
    return lambda *command, status: drill(
        "gc-pause", "--sweep", *options, "--", *command, status=status
    )


def test_the_django_shop_passes_the_sweep(sweep_shop):
    result = sweep_shop(*DJANGO, "runcoordinator", status=0)
    assert {each["task"] for each in result["freezes"]} == {"invoice", "late_fees"}
    assert any(
        "INSERT INTO" in f["statement"] and "shop_invoice" in f["statement"]
        for f in result["freezes"]
    )
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("unfenced", "an unfenced write"),
        ("second-connection", "a write through a second connection"),
        ("no-once", "an effect outside once"),
    ],
)
def test_a_sweep_names_the_mistake(sweep_shop, mistake, cause):
    result = sweep_shop(sys.executable, str(HERE / "careless_shop.py"), mistake, status=1)
    assert result["freezes"][-1]["cause"].startswith(cause)
    assert re.search(r"INSERT INTO .shop_invoice. .* VALUES \(\?", result["freezes"][-1]["cause"])


@pytest.mark.parametrize("scenario", ["gc-pause", "crash", "handover", "clock-skew"])
def test_coordinator_run(drill, gateway, scenario):
    post = f"COORDINATOR_RUN_KEY=$COORDINATOR_TOKEN {sys.executable} {HERE}/charger.py post"
    command = [*COMMAND, "run", "mailer", "--", "sh", "-c", f"while {post}; do sleep 0.3; done"]
    # A post that lands late puts the tokens out of order.
    options = ["--election", "mailer", "--ttl", "2s", "--resource", "GATEWAY_URL"]
    options += ["--check", "sort -n -c charges"]
    result = drill(scenario, *options, "--", *command, status=int(scenario == "gc-pause"))
    assert [each["number"] for each in result["promises"] if each["visible"]] == [1, 3, 6]


def test_a_service_that_cannot_be_attached_to_is_judged_from_the_store(drill, gateway):
    command = [sys.executable, "-I", "-m", "coordinator", "run", "mailer", "--", "sleep", "600"]
    result = drill("gc-pause", "--election", "mailer", "--ttl", "2s", "--", *command)
    assert [each["number"] for each in result["promises"] if each["visible"]] == [1, 6]
