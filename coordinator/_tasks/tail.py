"""The end of what one run printed, or the error that it raised, while it is still in memory."""

import json
import os
import threading
import traceback
from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from coordinator._tasks.masking import LONGEST_SECRET, mask

Stream: TypeAlias = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")

MAX_RUN_BYTES = 8 * 1024
"""Of one run's text, as JSON."""
_BUFFER = MAX_RUN_BYTES + LONGEST_SECRET
_LONGEST_MESSAGE = 2000
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Tail:
    """Safe on any thread."""

    def __init__(self) -> None:
        self.secrets: Collection[str] = ()
        self.error: BaseException | None = None
        self.size = 0
        """Bytes added so far, of which only the last are kept."""
        self._lock = threading.Lock()
        self._streams: dict[str, bytes] = {}

    def add(self, stream: Stream, chunk: bytes) -> None:
        with self._lock:
            self.size += len(chunk)
            self._streams[stream] = (self._streams.get(stream, b"") + chunk)[-_BUFFER:]

    def texts(self, secrets: Iterable[str]) -> tuple[dict[str, str], bool]:
        """Masked text by stream or "traceback", and whether any was left out. It reads files."""
        secrets = [*secrets, *self.secrets]
        with self._lock:
            streams = dict(self._streams)
        texts, truncated = {}, False
        for name, data in streams.items():
            texts[name] = mask(data.decode(errors="backslashreplace"), secrets)
            if len(data) == _BUFFER:
                texts[name], truncated = texts[name][LONGEST_SECRET:], True
        if self.error is not None:
            texts["traceback"] = _traceback(self.error, secrets)
        # The shortest goes first, so that a flood on one stream cannot push out the other.
        room = MAX_RUN_BYTES
        for index, name in enumerate(sorted(texts, key=lambda name: _size(texts[name]))):
            kept = _last(texts[name], room // (len(texts) - index))
            truncated |= kept != texts[name]
            texts[name], room = kept, room - _size(kept)
        return {name: text for name, text in texts.items() if text}, truncated


def _traceback(error: BaseException, secrets: list[str]) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    parts = []
    for part in traceback.format_exception(type(error), error, frames):
        # Of a long message it is the start that names the error.
        if len(part) > _LONGEST_MESSAGE + LONGEST_SECRET:
            start = mask(part[: _LONGEST_MESSAGE + LONGEST_SECRET], secrets)
            part = start[:-LONGEST_SECRET] + "...\n"
        parts.append(part)
    return mask("".join(parts), secrets).encode(errors="backslashreplace").decode()


def _size(text: str) -> int:
    return len(json.dumps(text))


def _last(text: str, limit: int) -> str:
    text = text[-limit:]
    while (excess := _size(text) - limit) > 0:
        text = text[max(1, excess // 12) :]  # No character takes more than 12 bytes.
    return text
