"""Fences: resources that refuse the writes of a leader that has been replaced."""

from importlib import import_module
from typing import TYPE_CHECKING

from coordinator._model import Fence, Stamp
from coordinator.fences._alembic import include_object

if TYPE_CHECKING:
    from coordinator.fences._django import DjangoFence as DjangoFence
    from coordinator.fences._file import FileFence
    from coordinator.fences._redis import RedisFence
    from coordinator.fences._sql import SqlFence

# Not DjangoFence, or `import *` would need Django.
__all__ = ["Fence", "FileFence", "RedisFence", "SqlFence", "Stamp", "include_object"]

# Each fence loads its driver, which a service that uses another should not pay for.
_HOMES = {
    "DjangoFence": "_django",
    "FileFence": "_file",
    "RedisFence": "_redis",
    "SqlFence": "_sql",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
