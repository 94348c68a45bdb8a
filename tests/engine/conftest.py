from contextlib import ExitStack

import pytest

from coordinator import Coordinator
from coordinator.testing import Cluster


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def node(store):
    """Makes started coordinators on a real store, and stops them afterwards."""
    with ExitStack() as stack:
        yield lambda name, url=store, **options: stack.enter_context(
            Coordinator(url, node=name, **options)
        )
