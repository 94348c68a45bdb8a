"""How a command ends: with a documented code and, if it failed, one line that says why."""

import re
import sys
from collections.abc import Callable
from typing import NoReturn

import click

from coordinator._errors import ConfigError, CoordinatorError, Unavailable

FAILED = 1
BAD_INPUT = 2
UNAVAILABLE = 69  # This and the next are those of sysexits.h, which few commands use themselves.
INTERNAL = 70
INTERRUPTED = 130


def exit_with(command: Callable[[], int | None]) -> NoReturn:
    try:
        code = command()
    except (click.Abort, KeyboardInterrupt):
        code = INTERRUPTED
    except Exception as error:
        code, message = _explain(error)
        click.echo(f"Error: {_one_line(message)}", err=True)
    sys.exit(code)


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case click.UsageError(ctx=click.Context() as ctx):
            hint = f"See '{ctx.command_path} --help'."
            if isinstance(error, click.NoSuchOption) and ctx.parent is None:
                hint = f"Options go after the command's name. {hint}"
            return BAD_INPUT, f"{error.format_message()} {hint}"
        case click.ClickException():
            return error.exit_code, error.format_message()
        case ConfigError():
            return BAD_INPUT, str(error)
        case Unavailable():
            return UNAVAILABLE, str(error)
        case CoordinatorError() | OSError():
            return FAILED, str(error) or type(error).__name__

    import logging

    logging.getLogger("coordinator").debug("internal error", exc_info=error)
    return INTERNAL, (
        f"internal error ({type(error).__name__}: {error}). Please report it, with the output of "
        "the same command under --log-level debug"
    )


def _one_line(message: str) -> str:
    from coordinator._address import redact
    from coordinator._model import printable

    # A URL typed in the wrong place comes back in a message that does not know it for one.
    message = re.sub(r"[A-Za-z][\w+.-]*://\S*[^\s'\"):,]", lambda url: redact(url[0]), message)
    return printable(re.sub(r"\s*\n\s*", " ", message), 4000)
