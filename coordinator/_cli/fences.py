"""Fences, from the URLs that --fence takes."""

from urllib.parse import unquote

from coordinator._address import redact
from coordinator._errors import ConfigError
from coordinator._model import Fence


def open_fence(url: str) -> Fence:
    from coordinator import fences

    scheme, _, rest = url.strip().partition("://")
    match scheme.lower().partition("+")[0]:
        case "postgresql" | "postgres" | "sqlite":
            return fences.SqlFence(url.strip())
        case "redis" | "rediss":
            return fences.RedisFence(url.strip())
        case "file" if rest.startswith("/"):
            return fences.FileFence(unquote(rest))
    raise ConfigError(
        f"bad fence URL '{redact(url)}': use postgresql://host/database, sqlite:///file.db, "
        "redis://host:6379/0 or file:///absolute/folder"
    )
