"""Puts the pages, and the checks in front of them, together."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from coordinator import ConfigError, CoordinatorError
from coordinator.admin import AsyncAdmin
from coordinator.dashboard._access import Gatekeeper
from coordinator.dashboard._pages import Pages, show_error

MIN_TOKEN = 16
SESSION_SECONDS = 12 * 3600


def create_app(
    url: str,
    *,
    token: str | None = None,
    controls: bool = False,
    hosts: Collection[str] = (),
    database: str | None = None,
    ttl: float | str = 10,
) -> ASGIApp:
    """The dashboard for the store at `url`, and for the queues in `database`. It does no I/O.

    Without a `token` it is read-only, and answers only loopback. `hosts` are the names by which
    browsers reach it. `ttl` is the candidates' own: a task is overdue once it is that late.
    """
    token = None if token is None else token.strip()
    if token is not None and not (len(token) >= MIN_TOKEN and token.isprintable()):
        raise ConfigError(
            f"the dashboard's token needs {MIN_TOKEN} printable characters or more, on one line: "
            "make one with `openssl rand -hex 16`"
        )
    if isinstance(hosts, str) or any(set(host) & {*":/*"} for host in hosts):
        raise ConfigError(
            f"bad hosts {hosts!r:.200}: list names alone, such as ['ops.example.com']"
        )
    if isinstance(controls, str | bytes):  # "false" would turn them on.
        raise ConfigError(f"bad controls {controls!r:.40}: give True or False")
    if (controls or hosts) and not token:
        raise ConfigError(
            "controls, and any address but loopback, need a token: set COORDINATOR_DASHBOARD_TOKEN "
            "for the command, or pass token= to create_app"
        )
    queues = None
    if database:
        from coordinator.queue import QueueAdmin

        queues = QueueAdmin(database)
    pages = Pages(AsyncAdmin(url, ttl=ttl), queues, token, controls)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with pages.admin:
            yield
        if queues:
            queues.close()

    sessions = Middleware(
        SessionMiddleware,
        secret_key=token or "",
        session_cookie="coordinator_dashboard",
        max_age=SESSION_SECONDS,
        same_site="strict",
    )
    app = Starlette(
        routes=[
            Route("/", pages.overview),
            Route("/elections/{election}", pages.election),
            Route("/elections/{election}/tasks/{task}", pages.task),
            Route("/queues/{queue}", pages.queue),
            Route("/controls/{action}", pages.control, methods=["GET", "POST"]),
            Route("/sign-in", pages.sign_in, methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[sessions] if token else [],
        exception_handlers={CoordinatorError: show_error, HTTPException: show_error},
        lifespan=lifespan,
    )
    return Gatekeeper(app, hosts, has_token=bool(token))
