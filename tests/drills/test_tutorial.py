"""docs/tutorial.md, followed to the letter, in one shell."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
A_MOMENT = """
for _ in $(seq 60); do
    sleep 1
    coordinator status 2>&1 | tr -d '\\n' | grep -q 'waiting: .*Europe/Rome' && break
done
"""


def save(name, text):
    return f"cat >{name} <<'END'\n{text}END\n"


def test_the_drill_fails_and_then_the_fence_holds(database, environment, tmp_path):
    blocks = re.findall(r"^```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    # `make test-install` does the installing, and the database is the tests' own.
    _install, shop, worker, start, steer, stop, drill, failure, change, again, success = blocks
    old, new = (line[1:] for line in change.splitlines(keepends=True))
    script = [
        *(save("shop.py", shop), save("worker.py", worker), start, A_MOMENT, steer, stop),
        f"(\n{drill}) >failure || test $? = 1\n",
        save("worker.py", worker.replace(old, new)),
        f"(\n{again}) >success\n",
    ]
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "DATABASE_URL": "postgresql+psycopg://" + database.partition("://")[2],
    }
    with (tmp_path / "output").open("w") as output:
        shell = subprocess.Popen(
            ["sh", "-ec", "".join(script)],
            cwd=tmp_path,
            env=environment | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, (tmp_path / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    for name, promised in (("failure", failure), ("success", success)):
        printed = (tmp_path / name).read_text()
        assert [line for line in promised.splitlines() if line not in printed] == [], printed
    assert "INSERT INTO invoice" in (tmp_path / "drill.html").read_text()
