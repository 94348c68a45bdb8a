"""Clears up after a sandbox whose owner died. It runs as a script, on the standard library alone.

Arguments: the owner's pid, the sandbox's folder, and any command to run last. This process leads
the process group that everything in the sandbox joins.
"""

import contextlib
import os
import shutil
import signal
import sys
import time


def main(owner: int, folder: str, errand: list[str]) -> None:
    # The kernel hangs up on an orphaned group that has a frozen member.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Not the end of a pipe: a child that the owner forked would hold that open.
    while os.getppid() == owner:
        time.sleep(0.2)
    group = os.getpid()
    if os.fork():
        return
    os.setsid()
    # An interrupt comes first because only then does PostgreSQL free its shared memory.
    for number, grace in ((signal.SIGINT, 0), (signal.SIGCONT, 1), (signal.SIGKILL, 0.3)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
        time.sleep(grace)
    shutil.rmtree(folder, ignore_errors=True)
    if errand:
        os.execvp(errand[0], errand)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
