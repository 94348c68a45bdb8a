"""From templates to responses. Whatever a template is given stays text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

T = TypeVar("T")

PAGE_SIZE = 50


def _shown(value: object) -> object:
    """HTML is escaped after this. Characters that could hide or reorder text are spelt out."""
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        text = value.replace("\r\n", "\n")
        return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
    return "" if value is None else value


_templates = Environment(
    loader=PackageLoader(__package__ or ""),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["json"] = partial(json.dumps, ensure_ascii=False)


def link(request: Request, *segments: str, **query: object) -> str:
    """It starts with the path at which the app is mounted."""
    path = "/".join(
        [request.scope.get("root_path", ""), *(quote(s, safe="@") for s in segments or [""])]
    )
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def render(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    def here(**changes: object) -> str:
        return "?" + urlencode({**request.query_params, "done": "", **changes})

    shared = {"link": partial(link, request), "here": here, "query": request.query_params}
    return HTMLResponse(_templates.get_template(template).render(shared | context), status)


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    number: int
    last: int
    total: int
    parameter: str

    @classmethod
    def of(cls, items: Sequence[T], request: Request, parameter: str) -> "Page[T]":
        """A list may shrink while somebody looks at its end, so any number gives some page."""
        asked, last = request.query_params.get(parameter, "")[:9], -(-len(items) // PAGE_SIZE) or 1
        number = min(max(int(asked), 1), last) if asked.isdecimal() else 1
        shown = items[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
        return cls(shown, number, last, len(items), parameter)
