"""Calls that are made together are sent together, and one that is refused fails no other."""

import asyncio

import pytest

from coordinator import ConfigError, aio
from coordinator.backend import Address
from coordinator_backends.memory import MemoryBackend


class Picky(MemoryBackend):
    refuses = None
    largest = 0

    def check(self, call, keys):
        if call == self.refuses and any(key.endswith("secret") for key in keys):
            self.largest = max(self.largest, len(keys))
            raise ConfigError("no permission")

    async def get(self, keys):
        self.check("get", keys)
        return await super().get(keys)

    async def commit(self, changes, guards):
        self.check("commit", [change.key for change in changes])
        return await super().commit(changes, guards)


@pytest.mark.parametrize("call", ["get", "commit"])
def test_only_the_faulty_call_of_a_batch_fails(namespace, call):
    backend = Picky(Address.parse(f"memory://{namespace}"))
    backend.refuses = call
    asyncio.run(put_together(backend))


async def put_together(backend):
    keys = [*"abcdefg", "secret", *"hijklmn"]
    async with aio.Coordinator(backend) as co:
        # A first call starts the engine's thread, so that the rest arrive together.
        await co.state.get("a")
        for _ in range(100):
            puts = (co.state.put(key, key) for key in keys)
            results = await asyncio.gather(*puts, return_exceptions=True)
            failed = [key for key, result in zip(keys, results, strict=True) if result]
            assert failed == ["secret"] and isinstance(results[7], ConfigError)
            if backend.largest > 1:
                break
        assert backend.largest > 1
        assert [await co.state.get(key) for key in "an"] == ["a", "n"]
