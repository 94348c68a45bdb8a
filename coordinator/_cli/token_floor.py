"""`coordinator token-floor`: the way back after a store was restored, wiped or replaced."""

from collections.abc import Sequence
from dataclasses import replace

import click

from coordinator._address import redact
from coordinator._cli import operating, options
from coordinator._cli.fences import open_fence
from coordinator._errors import ConfigError
from coordinator.admin import Admin, FenceToken


@click.command(
    "token-floor",
    epilog="""\b
Examples:
  coordinator token-floor billing --fence postgresql://db/bank --url etcd://a:2379/prod
  coordinator token-floor reports --fence file:///srv/reports --fence redis://cache:6379/0
""",
)
@options.name
@options.fences
@operating.reason
@operating.unused_node
@operating.common
def token_floor(
    admin: Admin, name: str, fences: Sequence[str], reason: str | None, as_json: bool
) -> None:
    """Make the fences of election NAME trust this store, and lift its tokens above theirs.

    Run it after the store was restored, wiped or replaced, and give every fence of the election.
    From then on they refuse any node that is left on another store. It is safe to repeat, at the
    cost of one change of leader.
    """
    if not fences:
        raise ConfigError("no fence: pass --fence URL for each one, or set COORDINATOR_FENCE")
    opened = [open_fence(each) for each in fences]
    for where in fences:
        # Opening it would make an empty one, which has seen no token.
        if where.lower().startswith("sqlite"):
            from coordinator._sql.engines import file_of, parse

            if (path := file_of(parse(where.strip()))) and not path.exists():
                raise ConfigError(f"there is no SQLite file {str(path)!r}: check the --fence URL")
    result = admin.token_floor(name, opened, reason=reason)
    held = tuple(map(FenceToken, map(redact, fences), (each.token for each in result.fences)))
    said = (f"held token {it.token}" if it.token else "had never seen this election" for it in held)
    lines = [f"{each.fence} {what}" for each, what in zip(held, said, strict=True)]
    lines.append(f"{name}: tokens now start above {result.floor}. Candidates need no restart.")
    operating.report(as_json, replace(result, fences=held), *lines)
