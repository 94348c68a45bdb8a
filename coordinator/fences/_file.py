"""A fence for the files in a folder, made of renames alone: a lock would outlast a frozen holder.

    FOLDER/.coordinator/NAMESPACE/ELECTION/STAMP/TERM/

The *name* of STAMP is the fence, so renaming it is a compare-and-set. Every publication is a rename
out of TERM, and every removal a rename into it, by a path that only the current term can resolve.
"""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from coordinator._election.term import TermState
from coordinator._errors import ConfigError, Unavailable
from coordinator._model import Stamp
from coordinator.fences._block import Block
from coordinator.fences._holder import is_replay, term_of
from coordinator.fences._swapping import SwappingFence
from coordinator.fences.protocol import Holder

_HOME = ".coordinator"
_FORMAT = "1"


class FileFence(SwappingFence):
    """Publishes whole files into a folder, for the current term only."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ConfigError(f"FileFence takes the path of a folder, not {folder!r}")
        self._folder = Path(folder).absolute()

    def __repr__(self) -> str:
        return f"FileFence({str(self._folder)!r})"

    def publish(self, term_or_run: Holder | None, name: str | os.PathLike[str]) -> Block[Path]:
        """Give the block a private path to write. When it ends, that file replaces `name`.

        Use `with` or `async with`. Readers see the old file or the new one, never a part.
        """
        return Block(self._publish(term_or_run, self._target(name)))

    def remove(self, term_or_run: Holder | None, name: str | os.PathLike[str]) -> None:
        """Remove a published file, if it is there."""
        target = self._target(name)
        with self._staged(term_or_run, target) as (term, staged):
            if is_replay(term_or_run):
                return
            with suppress(FileNotFoundError):
                target.rename(staged)
                _sync(target.parent)
                return
            self._check(term)

    @contextmanager
    def _publish(self, holder: Holder | None, target: Path) -> Iterator[Path]:
        with self._staged(holder, target) as (term, staged):
            yield staged
            self._check(term)
            if is_replay(holder):
                return
            if not staged.is_file():
                raise ConfigError(f"nothing to publish as {target}: write a file at the given path")
            _sync(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            self._check(term_of(holder, self))
            staged.rename(target)
            for parent in target.relative_to(self._folder).parents:
                _sync(self._folder / parent)

    @contextmanager
    def _staged(self, holder: Holder | None, target: Path) -> Iterator[tuple[TermState, Path]]:
        term = term_of(holder, self)
        self._check(term)
        # Many writers choose their format by the suffix.
        staged = self._staging(term.stamp) / (secrets.token_hex(8) + target.suffix[:32])
        if target.is_dir():
            raise ConfigError(f"{target} is a folder, and {self!r} handles only files")
        try:
            yield term, staged
        except FileNotFoundError:
            self._check(term)
            raise
        finally:
            with suppress(OSError):
                staged.unlink()

    def _check(self, term: TermState) -> None:
        """Only names the refusal. What enforces it is that the staging path no longer resolves."""
        if not self._staging(term.stamp).is_dir():
            raise term.refused(repr(self)) from None
        term.check()

    def _target(self, name: str | os.PathLike[str]) -> Path:
        path = PurePosixPath(name)
        parts = path.parts
        if not parts or path.is_absolute() or ".." in parts or "\0" in str(path):
            raise ConfigError(f"bad file name {str(name)!r}: give a path inside {self._folder}")
        if parts[0].lower() == _HOME:
            raise ConfigError(f"bad file name {str(name)!r}: {_HOME} holds the fence itself")
        return self._folder / path

    def _swap(self, stamp: Stamp, timeout: float, choose: Callable[[Stamp], Stamp]) -> Stamp:
        if not self._folder.is_dir():
            # Making it could hide a volume that is not mounted, and give each host its own fence.
            raise ConfigError(f"{self!r}: there is no such folder. Create or mount it")
        deadline = time.monotonic() + timeout
        while True:
            try:
                stored = self._stored(stamp)
                chosen = choose(stored)
                if chosen != stored:
                    self._marker(stored).rename(self._marker(chosen))
                elif chosen != stamp:
                    return stored
                self._take_over(chosen)
                return chosen
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise ConfigError(
                        f"cannot raise {self!r} ({error}): every candidate must be able to "
                        f"write in it, and in all that the others make under {_HOME}"
                    ) from None
                lost_race = error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST)
                if not lost_race or time.monotonic() >= deadline:
                    raise Unavailable(f"cannot raise {self!r}: {error}") from None
            time.sleep(0.005)

    def _take_over(self, stamp: Stamp) -> None:
        # A rename that resolved its path just before ours may still be waiting in the kernel. It
        # fails once the old staging folder is removed, so the fence is not raised until then.
        ours = self._staging(stamp)
        for other in list(ours.parent.iterdir()):
            if other != ours:
                shutil.rmtree(other)
        ours.mkdir(exist_ok=True)
        for parent in ours.relative_to(self._folder).parents:
            _sync(self._folder / parent)

    def _stored(self, stamp: Stamp) -> Stamp:
        home = self._marker(stamp).parent
        if not home.exists() or not os.listdir(home):
            self._create(stamp)
        names = [name for name in os.listdir(home) if not name.startswith(".")]
        if len(names) != 1:  # A listing that overlaps a rename can show both names, or neither.
            raise FileNotFoundError(errno.ENOENT, "expected exactly one stamp in", str(home))
        match names[0].split(","):
            case [version, origin, token, term] if version == _FORMAT and token.isdecimal():
                return replace(stamp, origin=origin, token=int(token), term=term)
        raise ConfigError(
            f"cannot read the fence {str(home / names[0])!r}: if a newer coordinator wrote it, "
            "upgrade this one"
        )

    def _create(self, stamp: Stamp) -> None:
        """A rename onto a folder that is not empty fails, so only the first of several succeeds."""
        path = self._marker(stamp)
        draft = path.parent.with_name(f".{secrets.token_hex(8)}")
        try:
            (draft / path.name).mkdir(parents=True)
            draft.rename(path.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _marker(self, stamp: Stamp) -> Path:
        name = f"{_FORMAT},{stamp.origin},{stamp.token},{stamp.term}"
        return self._folder / _HOME / stamp.namespace / stamp.election / name

    def _staging(self, stamp: Stamp) -> Path:
        return self._marker(stamp) / f"term-{stamp.term}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
