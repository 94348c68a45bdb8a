"""The pages. Each reads through the public interfaces, and fills in one template."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from coordinator import ConfigError, Conflict, CoordinatorError, Unavailable
from coordinator.admin import AsyncAdmin, StatusResult
from coordinator.dashboard._access import is_token
from coordinator.dashboard._controls import ACTIONS, TARGETS, number_of, perform, slot_of
from coordinator.dashboard._readings import Reading, Readings
from coordinator.dashboard._rendering import PAGE_SIZE, Page, link, render
from coordinator.dashboard._timeline import SPANS, lay_out

if TYPE_CHECKING:
    from coordinator.queue import QueueAdmin

TIMELINE_RUNS = 500
MAX_NAME = 80


def _matches(request: Request, *texts: str | None) -> bool:
    wanted = request.query_params.get("q", "").strip().casefold()
    return any(wanted in text.casefold() for text in texts if text)


async def _form(request: Request) -> dict[str, str]:
    async with request.form(max_files=0) as form:
        return {name: value for name, value in form.items() if isinstance(value, str) and value}


@dataclass(slots=True)
class Pages:
    admin: AsyncAdmin
    queues: "QueueAdmin | None"
    token: str | None = field(repr=False)
    controls: bool
    readings: Readings = field(default_factory=Readings)

    def viewer(self, request: Request) -> str:
        """Who is asking, for the history. Every page but the sign-in begins with this."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not self.token or (scheme.lower() == "bearer" and is_token(given, self.token)):
            return "dashboard"
        if name := request.session.get("name"):
            return f"{name} (dashboard)"
        raise HTTPException(401)

    def _render(
        self, request: Request, template: str, *readings: Reading[Any], **context: Any
    ) -> Response:
        """The first reading is the page's main one."""
        stale = [reading for reading in readings if reading.problem]
        done = ACTIONS.get(request.query_params.get("done", ""))
        context |= {"controls": self.controls, "stale": stale[:1], "done": done}
        return render(request, template, 503 if stale else 200, at=readings[0].at, **context)

    async def _status(self, name: str | None = None) -> Reading[StatusResult]:
        return await self.readings.get(("status", name), partial(self.admin.status, name))

    async def overview(self, request: Request) -> Response:
        self.viewer(request)

        async def count() -> Any:
            return await asyncio.to_thread(self.queues.queues) if self.queues else None

        status, queues = await asyncio.gather(self._status(), self.readings.get("queues", count))
        known = status.value or StatusResult((), (), ())
        elections = [each for each in known.elections if _matches(request, each.name)]
        tasks = [
            (election.name, task)
            for election in (known.elections if request.query_params.get("q") else ())
            for task in election.tasks
            if _matches(request, task.name, task.command)
        ]
        return self._render(
            request,
            "overview.html",
            status,
            queues,
            known=status.value,
            attention=Page.of(known.attention, request, "concerns"),
            elections=Page.of(elections, request, "page"),
            tasks=Page.of(tasks, request, "tasks"),
            queues=queues.value,
        )

    async def election(self, request: Request) -> Response:
        self.viewer(request)
        name, span = request.path_params["election"], request.query_params.get("span", "")
        span = span if span in SPANS else "1h"
        read = partial(self.admin.history, name, limit=TIMELINE_RUNS)
        status, history = await asyncio.gather(
            self._status(name), self.readings.get(("history", name), read)
        )
        if not (status.value and history.value and history.at):
            return self._render(request, "away.html", status, history)
        election = status.value.elections[0]
        tasks = [task for task in election.tasks if _matches(request, task.name, task.command)]
        return self._render(
            request,
            "election.html",
            status,
            history,
            election=election,
            cordons=status.value.cordons,
            attention=Page.of(status.value.attention, request, "concerns"),
            tasks=Page.of(tasks, request, "page"),
            history=history.value,
            timeline=lay_out(history.value, history.at, SPANS[span]),
            span=span,
            spans=SPANS,
        )

    async def task(self, request: Request) -> Response:
        self.viewer(request)
        election, name = request.path_params["election"], request.path_params["task"]
        slot = slot_of(request.query_params.get("slot"))

        async def read_output() -> Any:
            with suppress(Conflict):  # None is kept.
                return await self.admin.logs(election, name, slot=slot)

        read = partial(self.admin.history, election, task=name)
        status, history, output = await asyncio.gather(
            self._status(election),
            self.readings.get(("runs", election, name), read),
            self.readings.get(("output", election, name, slot), read_output),
        )
        tasks = status.value.elections[0].tasks if status.value else ()
        task = next((each for each in tasks if each.name == name), None)
        if not (status.value and task and history.value):
            return self._render(request, "away.html", status, history)
        return self._render(
            request,
            "task.html",
            status,
            history,
            output,
            election=status.value.elections[0],
            task=task,
            concerns=[each for each in status.value.attention if each.task == name],
            runs=Page.of(history.value.runs[::-1], request, "page"),
            history=history.value,
            output=output.value,
            slot=slot,
        )

    async def queue(self, request: Request) -> Response:
        self.viewer(request)
        if not (queues := self.queues):
            raise ConfigError("this dashboard has no queues: start it with --database")
        name, after = (
            request.path_params["queue"],
            number_of(request.query_params.get("after", "0")),
        )

        def read() -> Any:
            return queues.stats(name), queues.dead_letters(name, limit=PAGE_SIZE + 1, after=after)

        reading = await self.readings.get(("queue", name, after), lambda: asyncio.to_thread(read))
        if not reading.value:
            return self._render(request, "away.html", reading)
        stats, letters = reading.value
        more = len(letters) > PAGE_SIZE
        return self._render(
            request, "queue.html", reading, queue=stats, letters=letters[:PAGE_SIZE], more=more
        )

    async def control(self, request: Request) -> Response:
        """GET asks for a confirmation, and changes nothing. POST acts."""
        by, name = self.viewer(request), request.path_params["action"]
        if not self.controls:
            raise HTTPException(403, "This dashboard is read-only: start it with --controls.")
        targets = {
            key: request.query_params[key] for key in TARGETS if request.query_params.get(key)
        }
        if not (action := ACTIONS.get(name)) or not targets.keys() >= {*action.needs}:
            raise HTTPException(404, "There is no such control: follow a link from the dashboard.")
        back = [
            part
            for key in ("election", "task", "queue")
            if key in targets
            for part in (f"{key}s", targets[key])
        ]
        typed, error, status = {}, None, 200
        if request.method == "POST":
            typed = await _form(request)
            try:
                await perform(name, typed | targets, by, self.admin, self.queues)
                return RedirectResponse(link(request, *back, done=name), 303)
            except CoordinatorError as refusal:
                error, status = str(refusal), status_of(refusal)
            finally:
                self.readings.changed()
        context = {"name": name, "action": action, "targets": targets, "back": link(request, *back)}
        return render(request, "confirm.html", status, typed=typed, error=error, **context)

    async def sign_in(self, request: Request) -> Response:
        form = await _form(request)
        if not (self.token and is_token(form.get("token", ""), self.token)):
            return render(request, "sign_in.html", 401, name=form.get("name"), refused=True)
        request.session["name"] = form.get("name", "").strip()[:MAX_NAME] or "somebody"
        return RedirectResponse(link(request), 303)


def status_of(error: Exception) -> int:
    return 503 if isinstance(error, Unavailable) else 400 if isinstance(error, ConfigError) else 409


def show_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return render(request, "error.html", status_of(error), error=str(error))
    if error.status_code == 401:
        return render(request, "sign_in.html", 401, name=None, refused=False)
    return render(request, "error.html", error.status_code, error=error.detail)
