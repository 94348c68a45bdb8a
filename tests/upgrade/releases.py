"""Two releases in one environment: the released commit, and the working tree."""

import fcntl
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

RELEASED = "659b6af2ac9eb8194cfbdc4f5ce9f5bb1364a46c"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


def install(commit, tools=ROOT / ".tools"):
    """The folder that holds `commit`'s packages. Its dependencies are those of this environment."""
    target = tools / f"release-{commit[:7]}"
    tools.mkdir(exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            # Renamed once it is whole, so that an interrupted install is never taken for one.
            with tempfile.TemporaryDirectory(dir=tools) as scratch:
                archive, site = Path(scratch, "source.tar"), Path(scratch, "site")
                _must(
                    ["git", "-C", ROOT, "archive", "--prefix=source/", "-o", archive, commit],
                    f"the upgrade tests need commit {commit[:7]} from git's history. "
                    "In a shallow clone, run `git fetch --unshallow`",
                )
                pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
                _must(
                    [*pip, "--no-build-isolation", "--target", site, archive],
                    f"cannot install commit {commit[:7]}",
                )
                shutil.move(site, target)
    return target


def _must(command, problem):
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    if done.returncode:
        pytest.fail(f"{problem}\n{done.stderr}", pytrace=False)


@dataclass
class Release:
    name: str
    path: list[Path]
    """Where `coordinator` and `coordinator_backends` are. It comes first on `sys.path`."""
    folder: Path
    """Where its processes run."""

    @property
    def env(self):
        return {"PYTHONPATH": os.pathsep.join(map(str, self.path))}

    def python(self, *arguments, env=None):
        return subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env={**os.environ, **self.env, **(env or {})},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def command(self, *arguments, env=None):
        return self.python("-m", "coordinator", *arguments, env=env)

    def ask(self, *arguments):
        """The JSON result of a command that must succeed."""
        done = self.command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def owns(self, file):
        package = {"coordinator", "coordinator_backends"}
        return any(
            Path(file).is_relative_to(folder / name) for folder in self.path for name in package
        )


class Raised(Exception):
    """What a method of the service raised, as `Class: message`."""


class Remote:
    """`service.py` in a process of one release. Its methods are called as if they were here."""

    def __init__(self, fleet, release):
        self.release, self.label = release, f"{release.name}-{len(fleet.processes)}"
        self.process = fleet.spawn(
            self.label,
            *(sys.executable, "-P", HERE / "service.py", release.name),
            env=release.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.process.stdin.write(json.dumps([method, args, kwargs]).encode() + b"\n")
            self.process.stdin.flush()
            assert select.select([self.process.stdout], [], [], 90)[0], f"{method} hangs"
            line = self.process.stdout.readline()
            assert line, f"the {self.release.name} service died in {method}"
            reply = json.loads(line)
            assert all(map(self.release.owns, reply["packages"])), reply["packages"]
            if "raised" in reply:
                raise Raised(reply["raised"])
            return reply["value"]

        return call

    def crash(self):
        self.process.kill()
        self.process.wait()


def missing(old, new, path=""):
    """Where `new` lacks or changes something that `old` has. Added fields are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            problem
            for key in old
            for problem in (
                missing(old[key], new[key], f"{path}.{key}") if key in new else [f"{path}.{key}"]
            )
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for i, each in enumerate(old) for p in missing(each, new[i], f"{path}[{i}]")]
    return [] if old == new else [f"{path}: {old!r:.300} became {new!r:.300}"]
