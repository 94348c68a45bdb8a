"""Copied onto the PYTHONPATH of a drilled service, so that every Python there runs it at start-up.

It loads `attach` in those that go on to use a coordinator, and costs the others next to nothing.
"""

import importlib
import importlib.util
import os
import sys

_TRIGGER = "coordinator._api.coordinators"


class _Finder:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != _TRIGGER:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and importlib.util.find_spec("coordinator._drills.attach"):
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec):  # type: ignore[no-untyped-def]
        return None

    def exec_module(self, module):  # type: ignore[no-untyped-def]
        module.__loader__ = module.__spec__.loader = self._loader
        module.__loader__.exec_module(module)
        importlib.import_module("coordinator._drills.attach").install()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # The service may have a module of this name too, which this one would hide.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _this)
