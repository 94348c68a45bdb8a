"""One blocking implementation behind both `with` and `async with`."""

import asyncio
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Block(Generic[T]):
    """Under `async with`, entering and leaving happen on a thread, so the loop never waits."""

    def __init__(self, inner: AbstractContextManager[T]) -> None:
        self._inner = inner

    def __enter__(self) -> T:
        return self._inner.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._inner.__exit__(*failure)

    async def __aenter__(self) -> T:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *failure: Any) -> None:
        await asyncio.to_thread(self.__exit__, *failure)
