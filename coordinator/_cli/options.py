"""The options that commands share. Each is a decorator, named after what it passes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from coordinator._address import EXAMPLES
from coordinator._errors import ConfigError
from coordinator._model import check_election, seconds


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Seconds, from text such as `500ms` or `1h30m`."""

    name = "duration"

    def __init__(self, *, zero: bool = False) -> None:
        self._zero = zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        return seconds(value, param.opts[0] if param else "duration", zero=self._zero)


def _shared(name: str, *names: str, **settings: Any) -> Callable[[Any], Any]:
    variable = "COORDINATOR_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *names, envvar=variable, show_envvar=True, **settings)


def _require_url(ctx: click.Context, _param: click.Parameter, value: str | None) -> str | None:
    if not (value or "").strip() and not ctx.resilient_parsing:
        raise ConfigError(f"no store: pass --url or set COORDINATOR_URL; {EXAMPLES}")
    return value


def _check_election(_ctx: click.Context, _param: click.Parameter, value: str | None) -> str | None:
    return None if value is None else check_election(value)


class _Lines(click.types.StringParamType):
    """URLs hold commas, colons and even spaces, so their variable has one on each line."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [line.strip() for line in rv.splitlines() if line.strip()]


name = click.argument("name", callback=_check_election)
optional_name = click.argument("name", required=False, callback=_check_election)
url = _shared(
    "--url", metavar="URL", callback=_require_url, help="The store, as etcd://HOST:PORT/NAMESPACE."
)
optional_url = _shared("--url", metavar="URL", help="Use this store, not a throwaway one.")
node = _shared("--node", metavar="NAME", help="What to call this candidate.  [default: HOST-PID]")
fences = _shared(
    "--fence",
    "fences",
    metavar="URL",
    type=_Lines(),
    multiple=True,
    help="A fence: postgresql://, mysql://, sqlite://, redis://, file:///FOLDER or "
    "python:MODULE:NAME. Repeat it, or put one on each line of the variable.",
)
listen = _shared(
    "--listen", metavar="HOST:PORT", help="Serve /metrics, /healthz, /readyz and /leader."
)
listen_for_queues = click.option(
    "--listen", metavar="HOST:PORT", help="Serve /metrics, with depth, age and dead letters."
)
database = _shared("--database", metavar="URL", help="The database that holds the queues.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def ttl(default: str = "10s") -> Callable[[Any], Any]:
    return _shared(
        "--ttl",
        type=Duration(),
        default=default,
        show_default=True,
        help="How long the store waits for a silent leader.",
    )


def store(command: Any) -> Any:
    """Pass `url`, `ttl` and `node`."""
    return url(ttl()(node(command)))


def logs(level: str = "info") -> Callable[[Any], Any]:
    """Add --log-format and --log-level, and set up logging before the command runs."""

    def decorate(command: Any) -> Any:
        @_shared(
            "--log-format",
            type=click.Choice(["text", "json"], case_sensitive=False),
            default="text",
            show_default=True,
            help="How to write logs, which go to standard error.",
        )
        @_shared(
            "--log-level",
            type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
            default=level,
            show_default=True,
            help="The least that is logged. Only debug shows tracebacks.",
        )
        @functools.wraps(command)
        def with_logs(*args: Any, log_format: str, log_level: str, **kwargs: Any) -> Any:
            from coordinator._cli.log_format import configure

            configure(log_format, log_level)
            return command(*args, **kwargs)

        return with_logs

    return decorate


@contextmanager
def listening(co: Any, address: str | None) -> Iterator[None]:
    """Honour --listen while the block runs. Enter it before the coordinator starts."""
    if address is None:
        yield
        return
    from coordinator.metrics import serve

    with serve(co, address):
        yield
