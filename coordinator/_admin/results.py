"""What `coordinator.admin` returns. Each field is also one of the command's `--json`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

from coordinator._model import Leader
from coordinator.backend import Finding

RunOutcome: TypeAlias = Literal[
    "succeeded", "failed", "interrupted", "skipped", "running", "undoing"
]
ActionKind: TypeAlias = Literal[
    "pause",
    "resume",
    "trigger",
    "cancel",
    "cordon",
    "uncordon",
    "handover",
    "realign",
    "token-floor",
]
ConcernKind: TypeAlias = Literal[
    "no leader",
    "blocked",
    "ahead",
    "reload refused",
    "paused",
    "overdue",
    "failed",
    "interrupted",
    "skipped",
]


@dataclass(frozen=True, slots=True)
class RunRecord:
    """One attempt at a slot, or a range of skipped slots."""

    task: str
    slot: datetime
    until: datetime | None
    """The last of a range of skipped slots."""
    count: int | None
    """How many slots this covers. None is over 1,000."""
    trigger: str | None
    """An id, if the schedule did not ask for this run."""
    rerun: str | None
    """An id, if an operator had this slot run again."""
    node: str
    token: int
    attempt: int | None
    started: datetime | None
    seconds: float | None
    outcome: RunOutcome
    """`running` and `undoing` are only for now."""
    final: bool
    """No other attempt follows. Each slot has one such entry, and one more for each rerun."""
    cancelled: bool
    """`cancel` stopped it. Its outcome is then `failed`."""
    error: str | None
    """What went wrong, or why the slots were skipped."""
    undo_errors: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TermRecord:
    node: str
    token: int
    began: datetime
    ended: datetime | None
    """None while it leads, or if the node never came back to say."""
    seconds: float | None
    reason: str | None
    """Why it ended: `handover`, `cordoned`, `stopped`, `lease lapsed`, `node lost` and so on.

    None while it leads.
    """


@dataclass(frozen=True, slots=True)
class ActionRecord:
    """Something that an operator did.

    It is logged just after its change is stored. A command that is killed between the two, or that
    comes from an earlier release, leaves none.
    """

    action: ActionKind
    at: datetime
    by: str
    """`user@host`, where under `sudo` the user is the one who ran that. Nothing verifies it."""
    reason: str | None
    task: str | None
    node: str | None
    """The node that was cordoned or uncordoned, or that a handover named."""
    slot: datetime | None
    """The slot that was cancelled or run again."""
    ends: datetime | None
    """The end that a pause was given."""
    withdrawn: bool
    """It was taken back, because it took too long or its caller was interrupted."""


@dataclass(frozen=True, slots=True)
class HistoryResult:
    """Oldest first. Each `older_` field counts those that the limit left out."""

    election: str
    terms: tuple[TermRecord, ...]
    runs: tuple[RunRecord, ...]
    actions: tuple[ActionRecord, ...]
    older_terms: int
    older_runs: int | None
    """None if there may be some, but they were not read."""
    older_actions: int


@dataclass(frozen=True, slots=True)
class PauseStatus:
    since: datetime
    ends: datetime | None
    by: str | None
    """None if an earlier release made it."""
    reason: str | None


@dataclass(frozen=True, slots=True)
class TaskDefinition:
    node: str
    definition: str | None
    """None if this candidate lacks the task."""


@dataclass(frozen=True, slots=True)
class TaskStatus:
    name: str
    schedule: str | None
    """None until a leader has taken the task up."""
    command: str | None
    """For a crontab's entry, on the first candidate that has it."""
    last: RunRecord | None
    last_success: datetime | None
    running: tuple[RunRecord, ...]
    next: datetime | None
    paused: bool
    """By its own pause or by its election's."""
    pause: PauseStatus | None
    """Its own."""
    overdue: bool
    ahead: bool
    retired: bool
    differs: bool
    definitions: tuple[TaskDefinition, ...]
    """Each candidate's, if they differ."""


@dataclass(frozen=True, slots=True)
class CrontabStatus:
    file: str
    version: str
    """Of the entries that are in force. It is equal on nodes that would run the same things."""
    loaded: datetime
    refused: str | None
    """Why the last reload was refused, if it was."""


@dataclass(frozen=True, slots=True)
class CandidateStatus:
    node: str
    token: int
    priority: int
    foreign: bool
    """It is another program's ticket."""
    host: str | None
    """Set if the node has its default name, which a restart changes. `cordon` takes this too."""
    outdated: bool
    """Its release knows no cancels, reruns, timed pauses or cordons."""
    crontab: CrontabStatus | None


@dataclass(frozen=True, slots=True)
class BlockingFence:
    """A fence that refuses this store, and the token that it holds."""

    fence: str
    token: int


@dataclass(frozen=True, slots=True)
class ElectionStatus:
    name: str
    leader: Leader | None
    """The head of the queue."""
    draining: datetime | None
    """Since when the leader has been letting its runs finish, in order to step down."""
    candidates: tuple[CandidateStatus, ...]
    """The queue, with the leader first."""
    paused: bool
    pause: PauseStatus | None
    blocked: BlockingFence | None
    tasks: tuple[TaskStatus, ...]


@dataclass(frozen=True, slots=True)
class CordonStatus:
    node: str
    since: datetime
    by: str
    reason: str | None


@dataclass(frozen=True, slots=True)
class Concern:
    """Something that needs a person."""

    kind: ConcernKind
    election: str | None
    """None if the namespace has no election at all."""
    detail: str
    advice: str
    task: str | None = None
    node: str | None = None


@dataclass(frozen=True, slots=True)
class StatusResult:
    elections: tuple[ElectionStatus, ...]
    cordons: tuple[CordonStatus, ...]
    attention: tuple[Concern, ...]
    """The gravest first. `status --check` fails unless this is empty."""


@dataclass(frozen=True, slots=True)
class LogsResult:
    """The end of what one attempt wrote. The text is as it came: escape it before showing it."""

    election: str
    task: str
    slot: datetime
    attempt: int
    node: str
    outcome: RunOutcome
    error: str | None
    stdout: str
    stderr: str
    traceback: str
    truncated: bool


@dataclass(frozen=True, slots=True)
class DoctorResult:
    ok: bool
    """No finding is an error."""
    findings: tuple[Finding, ...]


@dataclass(frozen=True, slots=True)
class HandoverResult:
    election: str
    leader: Leader


@dataclass(frozen=True, slots=True)
class PauseResult:
    """How things stand after a pause or a resume, for the tasks that it concerned."""

    election: str
    paused: bool
    """Whether the whole election is."""
    paused_tasks: tuple[str, ...]
    running: tuple[str, ...]
    ends: datetime | None


@dataclass(frozen=True, slots=True)
class CancelResult:
    election: str
    runs: tuple[RunRecord, ...]
    """Those that were under way. One that ended by itself first is not `cancelled`."""


@dataclass(frozen=True, slots=True)
class CordonResult:
    node: str
    cordoned: bool
    elections: tuple[str, ...]
    """Those in which it stood as it was cordoned."""
    host: str | None
    """Set if `node` is a default name, which a restart changes. Cordon this to outlast one."""


@dataclass(frozen=True, slots=True)
class RealignedTask:
    task: str
    next: datetime | None
    ran_early: tuple[datetime, ...]
    """Slots that have run, and will run again."""


@dataclass(frozen=True, slots=True)
class RealignResult:
    election: str
    tasks: tuple[RealignedTask, ...]
    """Those that were moved."""


@dataclass(frozen=True, slots=True)
class FenceToken:
    fence: str
    token: int


@dataclass(frozen=True, slots=True)
class TokenFloorResult:
    election: str
    floor: int
    fences: tuple[FenceToken, ...]
    """What each held, in the order in which they were given."""
