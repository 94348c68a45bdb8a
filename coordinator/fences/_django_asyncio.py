"""Django's transactions block, and belong to a thread. asgiref carries asyncio code to it."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async

from coordinator._errors import ConfigError
from coordinator._sql.database import is_async

T = TypeVar("T")


@asynccontextmanager
async def on_one_thread(block: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter `block` on the thread where this code's ORM calls run, which no request shares."""
    stack, thread = ExitStack(), sync_to_async(threading.current_thread)
    async with ThreadSensitiveContext():
        if await thread() is not await thread():
            raise ConfigError(
                "this event loop, like a Cluster's, gives each ORM call a new thread, so no "
                "transaction can span them: call a sync function through sync_to_async"
            )
        # Shielded, since a block that was left open would be ended on some other thread.
        try:
            yield await sync_to_async(stack.enter_context)(block)
        except BaseException as error:
            raised = type(error), error, error.__traceback__
            if not await asyncio.shield(sync_to_async(stack.__exit__)(*raised)):
                raise
        else:
            await asyncio.shield(sync_to_async(stack.close)())


def blocking(function: Callable[..., Any]) -> Callable[..., Any]:
    """If it is async, its ORM calls come back to the calling thread, and so to its transaction."""
    is_async(function)  # Refuses what is not a function.

    def call(*args: Any) -> Any:
        result = function(*args)
        return async_to_sync(_awaited)(result) if inspect.isawaitable(result) else result

    call.__name__ = getattr(function, "__name__", "the step")
    return call


async def _awaited(work: Awaitable[T]) -> T:
    return await work


def as_called(work: Callable[[], T], *, awaited: bool = False) -> T | Awaitable[T]:
    """Do it now, or in a coroutine, where Django refuses to block, return it to be awaited."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        if not awaited:
            return work()
    return sync_to_async(work)()
