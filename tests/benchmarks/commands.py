"""`preview` as a crontab grows, and the runner's memory under a chatty command."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import wait_for

COORDINATOR = [sys.executable, "-m", "coordinator"]


def run(bench):
    preview(bench)
    chatty(bench)


def preview(bench):
    def seconds(lines, status=0):
        # Every schedule differs, so that nothing is worked out only once.
        path = bench.sandbox.folder / f"{lines}.crontab"
        entries = (
            f"{n % 60} {n // 60 % 24} {n // 1440 % 28 + 1} * * job {n}" for n in range(lines)
        )
        path.write_text("\n".join(["CRON_TZ=Europe/Rome", *entries]))
        samples = []
        for _ in range(bench.size(2, 1)):
            began = time.perf_counter()
            done = subprocess.run([*COORDINATOR, "preview", path], capture_output=True)
            samples.append(time.perf_counter() - began)
            assert done.returncode == status, done.stderr
        return samples

    few = bench.size(1000, 100)
    peer = (f"{few:,} lines", seconds(few))
    bench.record(f"`preview` of {few * 10:,} lines", seconds(few * 10), "s", peer=peer, at_most=12)
    bench.record("Refusing a crontab over 4 MiB", seconds(250_000, 2), "s", peer=peer, at_most=1)


def chatty(bench):
    def peak(name, command):
        folder = bench.sandbox.folder
        (folder / name).write_text(f"@reboot {command}; touch {folder / name}.done\n")
        url = bench.etcd.url(bench.namespace())
        runner = bench.sandbox.spawn(
            [*COORDINATOR, "cron", name, name, "--url", url], Path(os.devnull)
        )
        wait_for((folder / f"{name}.done").exists, 300)
        status = Path(f"/proc/{runner.pid}/status").read_text()
        runner.terminate()
        runner.wait()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    lines, mebibytes = bench.size((20_000, 16), (2000, 4))
    noise = f"seq -f '\\%200g' {lines}; head -c {mebibytes}M /dev/zero | tr '\\0' x"
    bench.record(
        f"Peak memory of `cron`, logging {lines:,} lines and one of {mebibytes} MiB",
        peak("chatty", noise),
        "MiB",
        store="etcd",
        peer=("a silent command", peak("silent", "true")),
        at_most=1.1,
    )
