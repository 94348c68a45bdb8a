"""The port behind `--listen`. It has its own threads, so that it can report a stuck engine."""

import re
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, generate_latest

from coordinator._engine.events import log
from coordinator._errors import ConfigError
from coordinator._faces.coordinators import BaseCoordinator
from coordinator.metrics._collector import tokens

STUCK_AFTER = 3.0
EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


class Server:
    """What `serve` returns. Use it in a `with`, or call `close`."""

    def __init__(
        self, coordinator: BaseCoordinator[Any], registry: CollectorRegistry, address: str
    ) -> None:
        self._coordinator, self._engine, self._registry = coordinator, coordinator._engine, registry
        self._turned = threading.Event()
        self._turned.set()
        self._listener = _Listener(address, self)
        self.port: int = self._listener.server_address[1]
        """The port in use, which the system chooses if it was given as 0."""
        serve = self._listener.serve_forever
        threading.Thread(target=serve, args=[0.2], name="coordinator-http", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, path: str) -> tuple[int, str]:
        match path.strip("/").split("/"):
            case ["metrics"]:
                return 200, generate_latest(self._registry).decode()
            case ["healthz"]:
                problem = self._problem()
                return (503, f"{problem}\n") if problem else (200, "ok\n")
            case ["leader"]:
                leads = any(tokens(self._engine).values())
            case ["leader", election]:
                leads = bool(tokens(self._engine).get(unquote(election)))
            case _:
                return 404, "try /metrics, /healthz, /leader or /leader/NAME\n"
        return (200, "leader\n") if leads else (503, "not the leader\n")

    def _problem(self) -> str | None:
        """Only what a restart would mend. A store that is away is not one of those."""
        engine = self._engine
        if not self._coordinator._started or engine.stopped:
            return "the coordinator is not running"
        # One question at a time, so that they do not pile up on a loop that is stuck.
        if (turned := self._turned).is_set():
            turned = self._turned = threading.Event()
            engine.runtime.soon(turned.set)
        if not turned.wait(STUCK_AFTER):
            return f"the engine has not answered for {STUCK_AFTER:g}s"
        keeping = engine.keeper._keeping
        if keeping and keeping.done() and not engine.stopping:
            return "the engine no longer keeps its lease: see the log"
        return None


class _Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: str, owner: Server) -> None:
        parts = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", str(address).strip())
        if not parts or int(parts[3]) > 65535:
            raise ConfigError(
                f"bad address to listen on {address!r:.200}: write HOST:PORT, such as "
                "127.0.0.1:9464, 0.0.0.0:9464 or [::1]:9464"
            )
        self.owner = owner
        self.address_family = socket.AF_INET6 if parts[1] else socket.AF_INET
        try:
            super().__init__((parts[1] or parts[2], int(parts[3])), _Handler)
        except (OSError, TypeError) as error:
            raise ConfigError(
                f"cannot listen on {address!r} ({error}): choose another address or port"
            ) from None

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Health checkers hang up as they please.
        log.debug("a request from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    timeout = 10

    def do_GET(self) -> None:
        status, text = self.server.owner._answer(self.path.partition("?")[0])
        body, metrics = text.encode(), self.path.startswith("/metrics")
        self.send_response(status)
        self.send_header("Content-Type", EXPOSITION if metrics else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_OPTIONS = do_GET  # HAProxy checks with OPTIONS.

    def log_message(self, format: str, *args: Any) -> None:
        pass
