"""The engine's event loop, which keeps working after the main thread has returned."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any


class EngineLoop(asyncio.SelectorEventLoop):
    """Executors refuse work once the main thread returns, though a service may live on in others.

    To reconnect, the engine must still look up host names and read passwords and certificates,
    all of which asyncio gives to an executor. Each such call then gets a thread of its own.
    """

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            if self.is_closed():
                raise
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(func(*args))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="coordinator-connect", daemon=True).start()
        return asyncio.wrap_future(future, loop=self)
