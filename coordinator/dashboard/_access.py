"""Who may see the dashboard, and from where."""

import hmac
from collections.abc import Collection
from ipaddress import ip_address

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_FORM_BYTES = 16 * 1024
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def is_token(given: str, token: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())


def _is_address(host: str, *, loopback: bool) -> bool:
    try:
        return ip_address(host).is_loopback or not loopback
    except ValueError:
        return False


class Gatekeeper:
    """Turns away what another site could make a browser send, before any page is looked at."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], has_token: bool) -> None:
        self._app, self._has_token = app, has_token
        self._hosts = {"localhost", *(host.strip().lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http":
            scope = dict(scope)  # Or our session would replace that of the app that mounts us.
            if refusal := self._refusal(Request(scope)):
                app = PlainTextResponse(refusal[1], refusal[0])
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A foreign site can point its own name at us. It cannot do that with a bare address.
        if name not in self._hosts and not _is_address(name, loopback=not self._has_token):
            return (
                400,
                "This Host is not allowed: give the dashboard a token, and name it in --host.",
            )
        client = request.client
        if not self._has_token and client and not _is_address(client.host, loopback=True):
            return 403, "Without a token, the dashboard answers only its own host."
        if origin is not None and origin.lower().partition("://")[2] != host:
            return 403, "This request comes from another origin."
        if request.method == "POST":
            # Browsers name the origin of every form. A script proves itself with the token.
            if origin is None and "authorization" not in request.headers:
                return 403, "This request names no origin."
            length = request.headers.get("content-length", "")
            if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_FORM_BYTES):
                return 413, f"A form needs a Content-Length, of {MAX_FORM_BYTES} bytes at most."
        return None
