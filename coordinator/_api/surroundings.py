"""For a fence whose framework keeps a connection for each thread, and must hear of each call."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)

from coordinator._model import Fence


class FenceAroundCalls(ABC):
    """Surrounds each task and callback of its election, where that code runs."""

    @abstractmethod
    def _around(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _around_async(self) -> AbstractAsyncContextManager[object]: ...


@contextmanager
def around(fences: Iterable[Fence]) -> Iterator[None]:
    with ExitStack() as stack:
        for fence in fences:
            if isinstance(fence, FenceAroundCalls):
                stack.enter_context(fence._around())
        yield


@asynccontextmanager
async def around_async(fences: Iterable[Fence]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for fence in fences:
            if isinstance(fence, FenceAroundCalls):
                await stack.enter_async_context(fence._around_async())
        yield
