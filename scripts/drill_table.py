"""Run every drill on every store that can have it, and rewrite the table in docs/drills.md."""

import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import click

PAGE = Path(__file__).parent.parent / "docs" / "drills.md"
BEGIN, END = "<!-- make drills -->\n", "<!-- end -->\n"
TTL, SEED = "4s", "1"


def drill(*arguments):
    command = [sys.executable, "-m", "coordinator", "drill", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        click.echo(done.stderr + re.sub(r"\s+", " ", done.stdout), err=True)
    return json.loads(done.stdout or '{"passed": false, "outcome": "error"}')


def run_one(scenario, backend):
    result = drill(scenario, "--backend", backend, "--ttl", TTL, "--seed", SEED)
    click.echo(f"{scenario} on {backend}: {cell(result)}", err=True)
    return result


def cell(result):
    if not result["passed"]:
        return f"**{result['outcome']}**"
    times = result["failover_seconds"]
    return f"pass, {max(times):.2f} s" if times else "pass, same leader"


@click.command(help=__doc__)
@click.option("--jobs", type=click.IntRange(1), default=2, help="How many drills to run at once.")
def main(jobs):
    scenarios = drill("--list")
    backends = max((scenario["backends"] for scenario in scenarios), key=len)
    with ThreadPoolExecutor(jobs) as pool:
        drills = {
            (scenario["name"], backend): pool.submit(run_one, scenario["name"], backend)
            for scenario in scenarios
            for backend in scenario["backends"]
        }
    results = {key: future.result() for key, future in drills.items()}
    rows = [["Scenario", *backends], ["---"] * (len(backends) + 1)]
    for name in (scenario["name"] for scenario in scenarios):
        cells = (cell(results[name, b]) if (name, b) in results else "n/a" for b in backends)
        rows.append([f"`{name}`", *cells])
    refused, landed = (
        sum(result.get(f"stale_writes_{what}", 0) for result in results.values())
        for what in ("refused", "landed")
    )
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows) + (
        f"\nOver these {len(results)} drills, {refused} stale writes were refused and {landed} "
        f"landed. One round each, with `--ttl {TTL} --seed {SEED}`,\n{jobs} at a time on "
        f"{os.cpu_count()} {platform.machine()} cores, at a load average of "
        f"{os.getloadavg()[2]:.1f}, on {date.today()}.\n"
    )
    before, _, rest = PAGE.read_text().partition(BEGIN)
    PAGE.write_text(before + BEGIN + text + END + rest.partition(END)[2])
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main()
