"""What happened in one election during a drill or a simulation, in a form that can be saved.

Times are seconds on one clock that every witness shares, and that no fault touches. Slots are
milliseconds since the Unix epoch.
"""

import json
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from coordinator._errors import ConfigError
from coordinator._model import printable

FORMAT = "coordinator-history"
VERSION = 1
MAX_FILE_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Belief:
    """A node found its term active at some instant before `since`, and at one after `until`.

    Read the clock for `since` after asking and for `until` before, so that a pause in between
    never stretches a belief. A term may have many of these, down to one for each question.
    """

    node: str
    token: int
    since: float
    until: float

    def joined(self, other: "Belief") -> "Belief":
        """A term never revives, so it was active all the way between any two sightings."""
        return replace(self, since=min(self.since, other.since), until=max(self.until, other.until))


@dataclass(frozen=True, slots=True)
class Fault:
    name: str
    node: str | None
    """None for a fault of the store, or of everybody."""
    start: float
    end: float
    took_effect: bool


@dataclass(frozen=True, slots=True)
class ObservedTask:
    name: str
    every: int | None
    """Milliseconds between slots, or None if they are `listed`."""
    first: int
    last: int
    """Every slot from `first` to `last` had time to end, and so must have a record."""
    steps: tuple[str, ...] = ()
    """The steps of a run that succeeds."""
    undoes: bool = False
    """Whether each step has an `undo`."""
    listed: tuple[int, ...] = ()

    @property
    def due(self) -> Sequence[int]:
        return range(self.first, self.last + 1, self.every) if self.every else self.listed


@dataclass(frozen=True, slots=True)
class Attempt:
    """One call of a task's function, as the function itself saw it."""

    node: str
    token: int
    task: str
    slot: int
    key: str
    number: int
    start: float
    end: float | None = None
    """None if it never came back."""
    returned: bool = False
    """True if it came back without raising."""


@dataclass(frozen=True, slots=True)
class ObservedWrite:
    """A write to a resource, as the node that tried it saw it."""

    node: str
    token: int
    start: float
    end: float
    outcome: Literal["accepted", "refused", "failed"]
    """'refused' is the resource's `StaleToken`; 'failed' is any other error."""
    run: str = ""
    step: str = ""


@dataclass(frozen=True, slots=True)
class Slots:
    """A final record in the store, of one slot or of a range."""

    task: str
    first: int
    last: int
    outcome: Literal["succeeded", "failed", "interrupted", "skipped"]


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    """A change that a resource really holds."""

    node: str
    token: int
    """0 for a change that no term made."""
    kind: Literal["write", "undo", "raise"] = "write"
    run: str = ""
    step: str = ""
    """With `run`, names an effect that must happen once. Empty for any other write."""
    account: str = ""
    amount: int = 0
    resource: str = "bank"


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    opening: int
    closing: int
    """As read from the resource at the end."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    """One run of the user's own check."""

    when: str
    start: float
    end: float
    status: int | None
    """None if it did not end in time."""
    output: str

    @property
    def broke(self) -> bool:
        return bool(self.status)

    @property
    def summary(self) -> str:
        if self.status is None:
            return f"did not end within {self.end - self.start:.0f} s (see --timeout)"
        return f"failed with exit status {self.status}" if self.status else "passed"


@dataclass(frozen=True, slots=True)
class Freeze:
    """The user's service was frozen with one request of a run held back."""

    node: str
    token: int
    task: str
    slot: str
    request: int
    """Its place among that run's requests, from 1."""
    resource: str
    statement: str
    """Without its values. Empty if it could not be read."""
    delivered: bool
    """Whether only its reply was late, because the request was the run's last."""
    successor: str
    seconds: float
    """From the freeze until the check could begin."""
    check: CheckResult | None = None
    cause: str = ""

    @property
    def moment(self) -> str:
        shown = f": {self.statement}" if self.statement else ""
        side = "after" if self.delivered else "before"
        return f"{side} request {self.request} to {self.resource}{shown}"

    @property
    def place(self) -> str:
        return f"node {self.node}" + (f", task {self.task}, slot {self.slot}" if self.task else "")


@dataclass(frozen=True, slots=True)
class AffectedSlot:
    """What a fault in a running deployment did to one slot, or to a range of them."""

    task: str
    slot: str
    what: Literal["late", "rerun", "skipped", "interrupted"]
    detail: str


@dataclass(frozen=True, slots=True)
class Unseen:
    """A promise that this kind of drill cannot judge, and why."""

    promise: int
    reason: str


@dataclass(frozen=True, slots=True)
class History:
    scenario: str
    backend: str
    ttl: float
    start: float
    end: float
    seed: int | None = None
    fenced: bool = True
    nodes: tuple[str, ...] = ()
    tasks: tuple[ObservedTask, ...] = ()
    faults: tuple[Fault, ...] = ()
    beliefs: tuple[Belief, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    writes: tuple[ObservedWrite, ...] = ()
    slots: tuple[Slots, ...] = ()
    ledger: tuple[LedgerEntry, ...] = ()
    """In the order in which each resource committed them."""
    accounts: tuple[Account, ...] = ()
    date: str = ""
    """When a real drill was run, for its readers."""
    doubts: tuple[str, ...] = ()
    """What kept the drill from going as planned. With any, it cannot pass."""
    # The rest is for drills of the user's own service or deployment.
    election: str = ""
    task_names: tuple[str, ...] = ()
    unseen: tuple[Unseen, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    freezes: tuple[Freeze, ...] = ()
    affected: tuple[AffectedSlot, ...] = ()
    leaderless: float | None = None
    """Seconds with no leader, in a running deployment."""
    max_failover: float | None = None
    notes: tuple[str, ...] = ()
    """What a reader should know of the drill's reach. They do not keep it from passing."""

    def __post_init__(self) -> None:
        if self.ttl <= 0 or any(t.every is not None and t.every <= 0 for t in self.tasks):
            raise ValueError("the TTL and each task's interval must be positive")


def today() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def save(history: History, path: Path) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(history)})
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot save the history to {str(path)!r}: {error.strerror}") from None


def load(path: Path) -> History:
    def refusal(problem: str) -> ConfigError:
        return ConfigError(f"cannot judge {str(path)!r}: {printable(problem)}")

    advice = "give a history that `coordinator drill` saved"
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise refusal(f"{error.strerror}; {advice}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise refusal(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB; drill fewer rounds")
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise refusal(f"it is not JSON ({error}); {advice}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise refusal(f"it is not a history; {advice}")
    if (version := data.get("version")) != VERSION:
        raise refusal(
            f"its format is version {version!r:.40}, and this release reads version {VERSION}; "
            "upgrade coordinator"
        )
    try:
        history: History = _read(History, data, "history")
    except ValueError as error:
        raise refusal(f"it is damaged ({error}); {advice}") from None
    return history


def _read(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from JSON, holding each value to its annotation."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _read(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_read(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(value))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        found = {}
        for field in fields(kind):
            if field.name in value:
                found[field.name] = _read(field.type, value[field.name], f"{where}.{field.name}")
            elif field.default is MISSING:
                raise ValueError(f"{where} has no {field.name}")
        return kind(**found)
    if kind in (int, float):
        # The bound also turns away NaN, against which every comparison would seem to hold.
        if type(value) in (int, kind) and abs(value) < 2**63:
            return value
    elif type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{where} cannot be {value!r:.60}")
