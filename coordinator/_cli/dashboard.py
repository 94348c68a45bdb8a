"""`coordinator dashboard`: the operator's pages, served until it is stopped."""

import os
import socket
from ipaddress import ip_address
from pathlib import Path

import click

from coordinator._address import listen_on
from coordinator._cli import operating, options
from coordinator._errors import ConfigError, how_to_install

TOKEN = "COORDINATOR_DASHBOARD_TOKEN"


@click.command(
    epilog="""\b
Examples:
  coordinator dashboard
  export COORDINATOR_DASHBOARD_TOKEN=$(openssl rand -hex 16)
  coordinator dashboard --controls --listen 0.0.0.0:8377 --host ops.example.com
"""
)
@options.url
@options.ttl()
@click.option(
    "--listen", metavar="HOST:PORT", default="127.0.0.1:8377", show_default=True, help="Where."
)
@click.option("--controls", is_flag=True, help="Allow changes. It needs a token.")
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"Holds the token that viewers must give. Or set {TOKEN}.",
)
@click.option(
    "--host", "hosts", metavar="NAME", multiple=True, help="A name that browsers use. Repeatable."
)
@options.database
@operating.unused_node
@options.logs("warning")
def dashboard(
    url: str,
    ttl: float,
    listen: str,
    controls: bool,
    token_file: Path | None,
    hosts: tuple[str, ...],
    database: str | None,
) -> None:
    """Serve pages that show what needs attention, each election, and each task's runs.

    It is read-only and on loopback, unless it has a token. It keeps nothing of its own.
    """
    try:
        import uvicorn

        from coordinator.dashboard import create_app
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"the dashboard needs {error.name}: {how_to_install('dashboard')}"
        ) from None

    token = os.environ.get(TOKEN) or None
    if token_file:
        try:
            token = token_file.read_text("utf-8-sig")
        except UnicodeError:
            raise ConfigError(f"{str(token_file)!r} is not UTF-8: save it as that") from None
    app = create_app(url, token=token, controls=controls, hosts=hosts, database=database, ttl=ttl)
    with listen_on(listen) as (family, address):
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        host, port = listener.getsockname()[:2]
        if not (token or ip_address(host).is_loopback):
            raise ConfigError(
                f"any address but loopback needs a token: set {TOKEN}, or --token-file"
            )
        listener.listen()
    click.echo(f"The dashboard is at http://{f'[{host}]' if ':' in host else host}:{port}/")
    settings = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    uvicorn.Server(settings).run([listener])
