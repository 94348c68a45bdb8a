"""One ping or one failure hook, as a process that ends in time whatever becomes of its parent.

A thread would not do: a name lookup, or a server that answers byte by byte, can hold one forever.
The request comes on standard input, since it is secret. What went wrong goes to standard output.
It is run by its path and imports only the standard library, so that it starts quickly.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

MAX_HOOK_OUTPUT = 1000
_PR_SET_CHILD_SUBREAPER = 36


def ping(url: str, limit: float) -> str:
    from urllib.error import HTTPError, URLError
    from urllib.request import Request, urlopen

    os.nice(10)
    signal.setitimer(signal.ITIMER_REAL, limit)  # Unhandled, it ends us in any call.
    try:
        urlopen(Request(url, headers={"User-Agent": "coordinator"})).close()
    except HTTPError as error:
        return f"HTTP status {error.code}"
    except Exception as error:
        # Only its kind, since its message may quote the URL.
        return type(error.reason if isinstance(error, URLError) else error).__name__
    return ""


def hook(launch: dict[str, Any], stdin: str, limit: float) -> str:
    def time_out(*_: object) -> None:
        raise TimeoutError

    if sys.platform == "linux":
        import ctypes

        # Or the hook's orphans would go to our parent, which does not reap them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    uid, gid, groups = launch["identity"] or (None, None, None)
    (source, feed), (printed, sink) = os.pipe(), os.pipe()
    with open(feed, "w", encoding="utf-8") as file:
        file.write(stdin)  # A run's output fits in a pipe.
    if uid is not None:  # Or it could not open /dev/stdout.
        for pipe in (source, sink):
            os.fchown(pipe, uid, gid or 0)
    try:
        process = subprocess.Popen(
            launch["argv"],
            env=launch["env"],
            cwd=launch["cwd"],
            stdin=source,
            stdout=sink,
            stderr=sink,
            user=uid,
            group=gid,
            extra_groups=groups,
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot run {launch['argv'][0]!r}: {error.strerror}"
    os.close(sink)
    said = b""
    signal.signal(signal.SIGALRM, time_out)
    try:
        signal.setitimer(signal.ITIMER_REAL, limit)
        while chunk := os.read(printed, 65536):
            said = (said + chunk)[-MAX_HOOK_OUTPUT:]
        code = process.wait()
        _reap(-1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        problem = f"exit status {128 - code if code < 0 else code}" if code else ""
    except TimeoutError:
        problem = f"timed out after {limit:g}s"
        with suppress(ProcessLookupError, PermissionError, TimeoutError):
            os.killpg(process.pid, signal.SIGKILL)
            signal.setitimer(signal.ITIMER_REAL, 2)
            _reap(-process.pid)
        signal.setitimer(signal.ITIMER_REAL, 0)
    text = said.decode(errors="backslashreplace").strip()
    return f"{problem}: {text}" if problem and text else problem


def _reap(which: int) -> None:
    with suppress(ChildProcessError):
        while True:
            os.waitpid(which, 0)


if __name__ == "__main__":
    request = json.load(sys.stdin)
    problem = ping(**request) if "url" in request else hook(**request)
    with suppress(BrokenPipeError):
        os.write(1, problem.encode(errors="backslashreplace"))
