"""One document behind each kind of fence. Run as a script: a leader that freezes as it writes."""

import os
import runpy
import signal
import sys
from pathlib import Path
from urllib.request import urlopen

from coordinator import Coordinator
from coordinator.fences import FileFence

EXAMPLE = Path(__file__).parents[2] / "examples" / "http_fence"


class InFile:
    def __init__(self, where):
        self.where, self.fence = where, FileFence(where)
        self.last_call = os, "rename"

    def write(self, term, text, inside=lambda: None):
        with self.fence.publish(term, "document") as path:
            inside()
            path.write_text(text)

    def read(self):
        return Path(self.where, "document").read_text()


class InRedis:
    def __init__(self, where):
        import redis

        from coordinator.fences import RedisFence

        self.where, self.fence = where, RedisFence(where)
        self.client = redis.from_url(where)
        self.last_call = redis.Redis, "eval"

    def write(self, term, text, inside=lambda: None):
        with self.fence.transaction(term) as tx:
            inside()
            tx.set(f"{term.stamp.namespace}:document", text)
        self.key = f"{term.stamp.namespace}:document"

    def read(self):
        return self.client.get(self.key).decode()


class InService:
    def __init__(self, where):
        self.where = where
        self.fence = runpy.run_path(str(EXAMPLE / "client.py"))["Documents"](where)
        self.last_call = self.fence, "_put"

    def write(self, term, text, inside=lambda: None):
        inside()
        self.fence.write(term, "document", text.encode())

    def read(self):
        with urlopen(f"{self.where}/documents/document", timeout=30) as response:
            return response.read().decode()


def freeze():
    print("freezing", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


def main(kind, where, url, moment):
    resource = globals()[kind](where)
    with Coordinator(url, ttl=2) as co:
        term = co.election("reports", fences=[resource.fence]).wait(60)
        if moment == "after the last check":
            real = getattr(*resource.last_call)
            setattr(*resource.last_call, lambda *args, **kw: freeze() or real(*args, **kw))
        try:
            resource.write(term, "stale", freeze if moment == "inside" else lambda: None)
            print("landed")
        except Exception as error:
            print(type(error).__name__)


if __name__ == "__main__":
    main(*sys.argv[1:])
