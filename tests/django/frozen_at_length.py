"""The shop, frozen before each request, in the cases that are too long for `make test`."""

import pytest

from tests.django.test_django_shop import freeze_while_invoicing, frozen  # noqa: F401
from tests.support.databases import on_servers, only_mysql


@only_mysql
@pytest.mark.timeout(900)
def test_a_frozen_leader_lands_no_stale_row_and_an_unfenced_one_does(frozen):  # noqa: F811
    freeze_while_invoicing(frozen)


@on_servers
@pytest.mark.timeout(900)
def test_a_leader_frozen_in_a_step_lands_no_stale_row(frozen):  # noqa: F811
    requests = b""
    with frozen(SWEEP_TASK="late_fees") as cases:
        for request, replaced, woken in cases:
            assert replaced == woken, request
            requests += request
    assert b"fees" in requests and b"COMMIT" in requests
