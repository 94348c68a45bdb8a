"""Fences, from the URLs that --fence takes."""

import pkgutil
from urllib.parse import unquote

from coordinator._address import redact
from coordinator._errors import ConfigError
from coordinator._model import Fence


def open_fence(url: str) -> Fence:
    from coordinator import fences

    if url.startswith("python:"):
        return _imported(url.removeprefix("python:"))
    scheme, _, rest = url.strip().partition("://")
    match scheme.lower().partition("+")[0]:
        case "postgresql" | "postgres" | "mysql" | "mariadb" | "sqlite":
            return fences.SqlFence(url.strip())
        case "redis" | "rediss":
            return fences.RedisFence(url.strip())
        case "file" if rest.startswith("/"):
            return fences.FileFence(unquote(rest))
    raise ConfigError(
        f"bad fence URL '{redact(url)}': use postgresql://host/database, mysql://host/database, "
        "sqlite:///file.db, redis://host:6379/0, file:///absolute/folder or python:module:name"
    )


def _imported(name: str) -> Fence:
    """A fence that the user wrote has no URL, so it is named as an object in their code."""
    try:
        fence = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"cannot import the fence {name!r} ({error}): write python:module:name, "
            "with the module installed or on PYTHONPATH"
        ) from None
    if isinstance(fence, type) or not isinstance(fence, Fence):
        raise ConfigError(f"{name!r} is not a fence: name an object with raise_to() and adopt()")
    return fence
