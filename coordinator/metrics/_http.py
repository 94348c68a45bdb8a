"""The port behind `--listen`. It has its own threads, so that it can report a stuck engine."""

import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, generate_latest

from coordinator._address import listen_on
from coordinator._api.coordinators import BaseCoordinator
from coordinator._runtime.events import log
from coordinator.metrics._collector import tokens

STUCK_AFTER = 3.0
EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


class MetricsServer:
    """Serves a registry at /metrics. Use it in a `with`, or call `close`."""

    def __init__(self, registry: CollectorRegistry, address: str) -> None:
        self._registry = registry
        self._tcp = _TcpServer(address, self)
        self.port: int = self._tcp.server_address[1]
        """The port in use, which the system chooses if it was given as 0."""
        serve = self._tcp.serve_forever
        threading.Thread(target=serve, args=[0.2], name="coordinator-http", daemon=True).start()

    def close(self) -> None:
        self._tcp.shutdown()
        self._tcp.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, path: str) -> tuple[int, str]:
        if path.strip("/") != "metrics":
            return 404, "try /metrics\n"
        return 200, generate_latest(self._registry).decode()


class Server(MetricsServer):
    """What `serve` returns. It also reports a coordinator's health, and whether it leads."""

    def __init__(
        self, coordinator: BaseCoordinator[Any], registry: CollectorRegistry, address: str
    ) -> None:
        self._coordinator, self._engine = coordinator, coordinator._engine
        self._answered = threading.Event()
        self._answered.set()
        super().__init__(registry, address)

    def _answer(self, path: str) -> tuple[int, str]:
        match path.strip("/").split("/"):
            case ["metrics"]:
                return super()._answer(path)
            case ["healthz" | "readyz" as probe]:
                problem = self._problem() or (self._unready() if probe == "readyz" else None)
                return (503, f"{problem}\n") if problem else (200, "ok\n")
            case ["leader"]:
                leads = any(tokens(self._engine.candidates).values())
            case ["leader", election]:
                leads = bool(tokens(self._engine.candidates).get(unquote(election)))
            case _:
                return 404, "try /metrics, /healthz, /readyz, /leader or /leader/NAME\n"
        return (200, "leader\n") if leads else (503, "not the leader\n")

    def _problem(self) -> str | None:
        """Only what a restart would mend. A store that is away is not one of those."""
        engine = self._engine
        if not self._coordinator._started or engine.stopped:
            return "the coordinator is not running"
        # One question at a time, so that they do not pile up on a loop that is stuck.
        if (answered := self._answered).is_set():
            answered = self._answered = threading.Event()
            engine.client.runtime.soon(answered.set)
        if not answered.wait(STUCK_AFTER):
            return f"the engine has not answered for {STUCK_AFTER:g}s"
        if engine.keeper.ended and not engine.stopping:
            return "the engine no longer keeps its lease: see the log"
        return None

    def _unready(self) -> str | None:
        """Ready means able to lead, so that a rollout stops at a node that could not."""
        hold = self._engine.keeper.hold
        return None if hold and hold.left() > 0 else "this node has no lease: see the log"


class _TcpServer(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: str, owner: MetricsServer) -> None:
        self.owner = owner
        with listen_on(address) as (self.address_family, where):
            super().__init__(where, _RequestHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Health checkers hang up as they please.
        log.debug("a request from %s failed", client_address, exc_info=True)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _TcpServer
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
