"""The setting COORDINATOR."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string

from coordinator._api.sync import Coordinator
from coordinator._errors import ConfigError

_OPTIONS = ("URL", "NODE", "TTL", "DRAIN", "FAST_FAILOVER")
_FROM_ENVIRONMENT = ("URL", "NODE", "TTL")
_EXAMPLE = "COORDINATOR = {'URL': 'etcd://a:2379/prod', 'TASKS': 'shop.tasks.define'}"


def from_settings() -> Coordinator:
    """A new coordinator with the project's tasks, not yet started.

    COORDINATOR_URL, COORDINATOR_NODE and COORDINATOR_TTL override the setting, so that a drill
    never joins the real election.
    """
    given = getattr(settings, "COORDINATOR", None)
    if not isinstance(given, Mapping) or not isinstance(given.get("TASKS"), str):
        raise ConfigError(f"the settings do not name a function that defines tasks: add {_EXAMPLE}")
    if unknown := [key for key in given if key not in ("TASKS", *_OPTIONS)]:
        raise ConfigError(
            f"COORDINATOR has the unknown key {unknown[0]!r:.200}: use TASKS, {', '.join(_OPTIONS)}"
        )
    options = {key.lower(): given[key] for key in _OPTIONS if given.get(key) is not None}
    for key in _FROM_ENVIRONMENT:
        if value := os.environ.get(f"COORDINATOR_{key}", "").strip():
            options[key.lower()] = value
    define = _function(given["TASKS"])
    if "url" not in options:
        raise ConfigError(f"no store is named: set COORDINATOR_URL, or write {_EXAMPLE}")
    define(coordinator := Coordinator(**options))
    if not (coordinator._elections or coordinator._shards):
        raise ConfigError(f"{given['TASKS']} stands in no election: call co.election(...) in it")
    return coordinator


def _function(path: str) -> Callable[[Coordinator], Any]:
    try:
        define: Callable[[Coordinator], Any] = import_string(path)
    except ImportError as error:
        raise ConfigError(f"cannot import COORDINATOR['TASKS'], {path!r:.200}: {error}") from error
    try:
        inspect.signature(define).bind(None)
        if not inspect.iscoroutinefunction(define):
            return define
    except TypeError:
        pass
    raise ConfigError(
        f"COORDINATOR['TASKS'] must name a plain function that takes the coordinator, and "
        f"{path!r:.200} is not one"
    )
