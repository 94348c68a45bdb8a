"""`update` commits at most once, whatever happens between a write and its lost reply."""

import asyncio

import pytest

from coordinator import Coordinator, Unavailable
from coordinator._address import Address
from coordinator._store.records import MAX_WRITERS
from coordinator_backends.memory import MemoryBackend


class Lossy(MemoryBackend):
    fault = None

    async def commit(self, changes, guards):
        if not self.fault or b'"value"' not in changes[0].value:
            return await super().commit(changes, guards)
        (lands, meanwhile), self.fault = self.fault, None
        if lands:
            await super().commit(changes, guards)
        await asyncio.to_thread(meanwhile)
        raise Unavailable("the reply was lost")


pytestmark = pytest.mark.parametrize("store", ["memory"], indirect=True)


@pytest.fixture
def lossy(store):
    backend = Lossy(Address.parse(store))
    with Coordinator(backend) as co:
        yield backend, co.state


def add(amount):
    return lambda value: (value or 0) + amount


@pytest.mark.parametrize("lands", [True, False])
@pytest.mark.parametrize("others", [0, 1, 50])
@pytest.mark.parametrize("start", [None, 0])
def test_exactly_once(node, lossy, lands, others, start):
    (backend, state), other = lossy, node("b").state
    if start is not None:
        other.put("k", start)
    backend.fault = lands, lambda: [other.update("k", add(100)) for _ in range(others)]
    state.update("k", add(1))
    assert backend.fault is None
    assert state.get("k") == 1 + 100 * others


def test_a_deletion_in_between_is_not_undone(node, lossy):
    (backend, state), other = lossy, node("b").state
    backend.fault = True, lambda: other.delete("k")
    with pytest.raises(Unavailable, match="whether the write landed"):
        state.update("k", add(1))
    assert state.get("k") is None


def test_it_does_not_guess_once_the_evidence_is_gone(node, lossy):
    backend, state = lossy
    others = [node(f"n{index}").state for index in range(MAX_WRITERS)]
    backend.fault = True, lambda: [other.update("k", add(100)) for other in others]
    with pytest.raises(Unavailable, match="whether the write landed"):
        state.update("k", add(1))
    assert state.get("k") == 1 + 100 * MAX_WRITERS
