"""A user's type checker accepts our examples, and knows what our functions return."""

import re
import subprocess
import sys
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
PROGRAM = """
from typing import Any, assert_type

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection

from coordinator import Run, aio
from coordinator.fences import Fence
from coordinator.fences import FileFence
from coordinator.fences import RedisFence
from coordinator.fences import SqlFence
from coordinator.queue import AsyncMessage, Message

bank = SqlFence("sqlite:///bank.db")
fences: list[Fence] = [bank, FileFence("."), RedisFence("redis://cache")]

def count(tx: Connection) -> int: ...
async def acount(tx: AsyncConnection) -> int: ...
async def arename(row: Any) -> dict[str, str]: ...

def task(run: Run, message: Message) -> None:
    assert_type(bank.once(run, "a", count), int)
    assert_type(bank.once(run, "b", lambda tx: count(tx), undo=lambda tx, n: None), int)
    assert_type(bank.update(run, "t", {"id": 1}, lambda row: {"n": 1}), dict[str, Any])
    assert_type(run.term.state.update("k", lambda old: str(old)), str)
    assert_type(message.once("a", count), int)

async def atask(run: aio.Run, message: AsyncMessage) -> None:
    assert_type(await bank.once(run, "a", acount), int)
    assert_type(await bank.update(run, "t", {"id": 1}, arename), dict[str, Any])
    assert_type(await run.term.state.update("k", lambda old: str(old)), str)
    assert_type(await run.term.state.update("k", arename), dict[str, str])
    assert_type(await message.once("a", acount), int)
"""


def test_pyright_accepts_the_readme_and_infers_results(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    assert "fences=[bank]" in "".join(examples)
    (tmp_path / "readme.py").write_text("\n".join(examples))
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    command = [sys.executable, "-m", "basedpyright", "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
