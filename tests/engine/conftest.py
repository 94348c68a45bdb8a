from contextlib import ExitStack

import pytest

from coordinator import Coordinator


@pytest.fixture
def node(store):
    """Makes started coordinators on a real store, and stops them afterwards."""
    with ExitStack() as stack:
        yield lambda name, url=store, **options: stack.enter_context(
            Coordinator(url, node=name, **options)
        )
