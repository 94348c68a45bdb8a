"""Fixtures that pytest finds by itself. Every pytest run loads this, so it imports little."""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from coordinator.testing import Cluster


@pytest.fixture
def coordinator_cluster() -> Iterator["Cluster"]:
    """A new `coordinator.testing.Cluster`, which is closed after the test."""
    from coordinator.testing import Cluster

    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def coordinator_url(monkeypatch: pytest.MonkeyPatch) -> str:
    """A store in this process that no other test shares. `COORDINATOR_URL` is set to it too."""
    url = f"memory://test-{secrets.token_hex(8)}"
    monkeypatch.setenv("COORDINATOR_URL", url)
    return url
